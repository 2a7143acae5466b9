"""The paper's convolutional network, which reads the probability of every configuration, averaged over k folds."""

from eigenatlas.analysis.mbl.cnn.network import load_cnn
from eigenatlas.analysis.mbl.cnn.training import check_trainable, train_cnn

__all__ = ["check_trainable", "load_cnn", "train_cnn"]
