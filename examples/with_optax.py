"""Race any optimizer of optax: gdbench compare mnist-5k --solver examples/with_optax.py:adabelief"""

import jax
import optax


def adabelief(task, step, beta=0.9):
    weights, state = task.weights, optax.adabelief(step).init(task.weights)
    for update, rows in enumerate(task.batches()):
        gradient = task.gradient(weights, rows)
        weights, state = _apply_update(weights, state, gradient, step * task.schedule(update), beta)
        yield weights


@jax.jit  # at module level it compiles once, for all step sizes that tuning tries
def _apply_update(weights, state, gradient, step, beta):
    updates, state = optax.adabelief(step, b1=beta).update(gradient, state, weights)
    return optax.apply_updates(weights, updates), state
