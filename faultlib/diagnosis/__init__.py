"""The diagnosis of one recording.

`measurement` splits the recording and pools the scores that `segments` computes for each segment.
`decision` derives the verdict from that measurement, `evidence` adds the tables, and `messages`
formats the findings for display.
"""
