"""Label-private training, for a party whose features are public and whose labels are not."""

from capc.label_dp.model_file import PrivateModel, load_model
from capc.label_dp.task import Trained
from capc.label_dp.training import METHODS, train

__all__ = ["METHODS", "PrivateModel", "Trained", "load_model", "train"]
