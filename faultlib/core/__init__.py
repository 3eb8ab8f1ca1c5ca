"""Recordings, data sets and windows, kinematics, labels, splitting, units and validation."""
