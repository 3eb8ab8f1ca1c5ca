"""The estimators, their training loop, and the model file format."""

import lazy_loader

# These are the only classes that a model file may name.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "baselines": ["AutoencoderClassifier", "DeepClustering", "SoftmaxCNN"],
        "cyclicnet": ["CyclicNet"],
        "hbsc": ["HBSCMCCNN"],
        "linear": ["CyclicClassifier", "SpectrumClassifier"],
        "torch_classifier": ["TorchClassifier"],
        "wsccnn": ["WSCCNN"],
    },
)
