"""What each part of CyclicNet's pre-training is worth. It takes about 20 minutes on 2 cores."""

import argparse
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import recordings as real
import safetensors.numpy
from scores import score_neighbors, score_unlabeled_auroc
from verdicts import count_named, count_normal, count_wrong, diagnose_recording

import faultlib as fl
from faultlib.datasets.machines import NUISANCES
from faultlib.diagnosis.segments import MAX_LOGIT
from faultlib.models import pretraining
from faultlib.models.network import load_pretrained_weights


def score_verdicts():
    rng, diagnosable = np.random.default_rng(0), real.get_diagnosable_faults()
    all_faults = [
        diagnose_recording(rec) for rec in real.get_faulty("cwru") + real.get_faulty("hit-sm")
    ]
    foreign = (real.add_impacts(r, o, rng) for r in real.get_healthy() for o in real.FOREIGN_ORDERS)
    # Without the shaft's lines to correct it, a wrong speed is left to the network.
    doubled = (
        real.copy_recording(rec, rpm=2 * rec.rpm) for rec in diagnosable + real.get_faulty("hit-sm")
    )
    early = (r.pick(i) for r in real.load_ims() if r.name < "2004.02.15.12" for i in (1, 2, 3))
    return {
        "named of 91": count_named(all_faults),
        "wrong": count_wrong(all_faults),
        "healthy normal": count_normal(map(diagnose_recording, real.get_healthy())),
        "transients, named": count_named(
            diagnose_recording(real.add_transients(rec, rng)) for rec in diagnosable
        ),
        "foreign, wrong": count_wrong(map(diagnose_recording, foreign)),
        "both named": count_named(map(diagnose_recording, real.mix_inner_and_outer())),
        "doubled, wrong": count_wrong(map(diagnose_recording, doubled)),
        "IMS, wrong": count_wrong(map(diagnose_recording, early)),
    }


@contextmanager
def use_weights(weights):
    """`fl.diagnose` and `CyclicNet.pretrained` use ``weights`` inside this block."""
    active_weights = load_pretrained_weights()
    shipped = dict(active_weights)
    active_weights.update(weights)
    try:
        yield
    finally:
        active_weights.update(shipped)


def create_always_faulty_layer():
    """A last layer that finds every part faulty, which leaves the harmonic test to decide."""
    layer = np.zeros_like(load_pretrained_weights()["part"])
    layer[-1] = MAX_LOGIT
    return {"part": layer}


def score_weights(weights):
    with use_weights(weights):
        net = fl.CyclicNet.pretrained()
        bearing, rig = score_neighbors(net)
        embedding = {
            "other-bearing": bearing,
            "other-rig": rig,
            "AUROC": score_unlabeled_auroc(net),
        }
        return embedding | score_verdicts()


def train_variants(examples, steps):
    """Each is trained on equally many examples, so a nuisance is left out by choosing them."""
    masks = {
        f"without {name}": ~has for name, has in zip(NUISANCES, examples.nuisances.T, strict=True)
    }
    count = min(mask.sum() for mask in masks.values())
    print(f"{count:,} examples and {steps:,} steps each", flush=True)
    subset = pretraining.PretrainingSet(*(array[:count] for array in examples))
    yield "all of it", pretraining.train_network(subset, steps=steps)
    yield (
        "without the contrastive loss",
        pretraining.train_network(subset, steps=steps, contrastive_weight=0),
    )
    for name, mask in masks.items():
        rows = np.flatnonzero(mask)[:count]
        yield (
            name,
            pretraining.train_network(
                pretraining.PretrainingSet(*(a[rows] for a in examples)), steps=steps
            ),
        )


def run_ablation(examples, steps):
    rows = {"as shipped": score_weights({})}
    rows |= {name: score_weights(weights) for name, weights in train_variants(examples, steps)}
    with use_weights(create_always_faulty_layer()):
        rows["the harmonic test alone"] = score_verdicts()
    print_table(rows)


def print_table(rows):
    print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=160_000)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--weights", type=Path, help="only score this file beside the shipped one")
    options = parser.parse_args()
    if options.weights:
        other = safetensors.numpy.load_file(options.weights)
        print_table({"as shipped": score_weights({}), options.weights.name: score_weights(other)})
    else:
        run_ablation(pretraining.simulate_examples(options.examples), options.steps)
