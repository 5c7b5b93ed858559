import numpy as np
from benchopt import BaseDataset


class Dataset(BaseDataset):
    name = "classic"

    def get_data(self):
        return dict(np.load("classic.npz"))
