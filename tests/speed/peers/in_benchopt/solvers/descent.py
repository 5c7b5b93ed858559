import numpy as np
from benchopt import BaseSolver
from benchopt.stopping_criterion import NoCriterion


class Solver(BaseSolver):
    name = "descent"
    parameters = {"batch_size, step_size": [(1, 0.002), (500, 1.0), (41_000, 16.0)]}  # noqa: RUF012
    stopping_criterion = NoCriterion(strategy="callback")

    def set_objective(self, X, y):
        self.X, self.targets = X, np.eye(10, dtype=X.dtype)[y]

    def get_next(self, epoch):
        return epoch + 1

    def run(self, callback):
        X, rng = self.X, np.random.default_rng()
        self.W = W = np.zeros((10, X.shape[1]), X.dtype)
        while callback():
            is_full = self.batch_size == len(X)
            for rows in [slice(None)] if is_full else rng.permutation(len(X)).reshape(-1, self.batch_size):
                x = X[rows]
                z = x @ W.T
                z = np.exp(z - z.max(1, keepdims=True))
                residuals = z / z.sum(1, keepdims=True) - self.targets[rows]
                W *= 1 - self.step_size * 1e-4
                W -= self.step_size / self.batch_size * (residuals.T @ x)

    def get_result(self):
        return {"W": self.W}
