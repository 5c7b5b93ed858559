"""Plain gradient descent, as a generator solver and as a restarting solver."""


def descend(task, step):
    weights = task.weights
    for update, rows in enumerate(task.batches()):
        weights -= step * task.schedule(update) * task.gradient(weights, rows)
        yield weights


def descend_with_restarts(task, step, iterations):
    weights = task.weights
    for update in range(iterations):
        weights = weights - step * task.schedule(update) * task.gradient(weights)
    return weights[:, :-1], weights[:, -1]
