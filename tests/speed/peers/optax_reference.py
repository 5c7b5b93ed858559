"""optax's versions of the built-in rules. Parameters are a list: each layer's matrix, then its biases."""

import jax
import optax


def create_optimizer(name, step_size, weight_decay=0.0, clip_norm=0.0):
    """Return the transformation, and a function from (state, parameters) to the evaluated parameters."""

    def select_matrices(tensors):
        return jax.tree.map(lambda tensor: tensor.ndim == 2, tensors)

    def label_tensors(tensors):
        return ["muon" if tensor.ndim == 2 else "adamw" for tensor in tensors[:-2]] + ["adamw"] * 2

    if name == "schedule-free-adamw":
        base = optax.chain(
            optax.scale_by_rms(0.999, 1e-8, eps_in_sqrt=False, bias_correction=True),
            optax.add_decayed_weights(weight_decay, select_matrices),
            optax.scale_by_learning_rate(step_size),
        )
        return optax.contrib.schedule_free(base, step_size), optax.contrib.schedule_free_eval_params
    if name == "prodigy":
        optimizer = optax.contrib.prodigy(
            step_size, weight_decay=weight_decay, weight_decay_mask=select_matrices
        )
    elif name == "muon":
        muon = optax.contrib.muon(step_size, weight_decay=weight_decay, consistent_rms=0.2)
        adamw, _ = create_optimizer("adamw", step_size, weight_decay)
        optimizer = optax.partition({"muon": muon, "adamw": adamw}, label_tensors)
    else:
        optimizer = getattr(optax, name)(step_size, weight_decay=weight_decay, mask=select_matrices)
    if clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(clip_norm), optimizer)
    return optimizer, lambda state, parameters: parameters
