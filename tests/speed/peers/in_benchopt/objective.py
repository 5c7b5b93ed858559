import numpy as np
from benchopt import BaseObjective


def compute_loss_and_error(X, y, W):
    z = X @ W.T
    z -= z.max(1, keepdims=True)
    losses = np.log(np.exp(z).sum(1)) - z[np.arange(len(y)), y]
    return float(losses.mean()), float((z.argmax(1) != y).mean())


class Objective(BaseObjective):
    name = "softmax"

    def set_data(self, **data):
        self.data = data

    def get_objective(self):
        return {"X": self.data["X"], "y": self.data["y"]}

    def get_one_result(self):
        return {"W": np.zeros((10, self.data["X"].shape[1]), np.float32)}

    def evaluate_result(self, W):
        loss, _ = compute_loss_and_error(self.data["X"], self.data["y"], W)
        test_cost, test_error = compute_loss_and_error(self.data["X_test"], self.data["y_test"], W)
        cost = loss + 1e-4 / 2 * float((W * W).sum())
        return {"value": cost, "test_cost": test_cost, "test_error": test_error}
