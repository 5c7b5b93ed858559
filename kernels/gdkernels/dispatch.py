"""Backend and kernel selection, and the time and memory estimates that need no training run."""

from dataclasses import replace
from typing import Any

from gdkernels.backends.linear.backend import LINEAR_BACKEND, MIN_ROWS_PER_THREAD, NOMINAL_VECTOR_BYTES
from gdkernels.codegen.backend import ModelBackend
from gdkernels.method import Method
from gdkernels.models import Model
from gdkernels.optimizers.fusion import plan_fusion
from gdkernels.optimizers.graph import ResidualStorage
from gdkernels.optimizers.tracing import RuleError, compute_loss_digest
from gdkernels.problem import Problem
from gdkernels.runtime import cpu
from gdkernels.runtime.spec import KernelSpec

MIN_CHECKED_BYTES = 200_000_000  # smaller allocations are assumed to fit in memory
MIN_GRADIENT_SECONDS, MIN_STAGE_SECONDS = 5e-5, 5e-4  # per thread and update, for a rule on whole tensors
SLOW_PATH_FACTOR = 8  # relative to the time of a plain SGD update


def select_backend(model: Model) -> ModelBackend:
    if not model.hidden:
        return LINEAR_BACKEND
    from gdkernels.backends.mlp.backend import MLP_BACKEND  # imported lazily to reduce start-up time

    return MLP_BACKEND


def create_spec(problem: Problem, precision: str | None = None, **options: Any) -> KernelSpec:
    """Return the base spec for `problem`. `precision` defaults to the data's, and `options` set fields."""
    data = problem.loss, problem.output_count, problem.is_sparse, problem.precision
    backend, options["weighted"] = select_backend(problem.model), problem.sample_weight is not None
    options.update(loss_digest=compute_loss_digest(problem.loss), grid=problem.is_grid)
    return KernelSpec(cpu.detect_target_cpu(), backend, *data, precision or problem.precision, **options)


def select_training_kernel(problem: Problem, method: Method, max_threads: int = 1) -> tuple[KernelSpec, int]:
    """Return the spec of the training kernel and its thread count."""
    sequential = not method.shuffles_rows(problem.row_count)
    graph = method.rule.trace(problem.model, problem.is_sparse)
    spec = create_spec(problem, rule=graph, average=bool(method.average), sequential=sequential)
    select_kernel = select_backend(problem.model).select_training_kernel
    if graph.is_elementwise:
        return select_kernel(problem, method, spec, max_threads)
    # The rule needs whole tensors, so threads never partition the features.
    spec = replace(select_kernel(problem, method, spec, 1)[0], fused_update=False)
    if graph.residual_storage is ResidualStorage.PER_UPDATE and method.replacement:
        return spec, 1  # two threads that sampled the same row would race to store its residual
    gradient_seconds = spec.backend.estimate_update_seconds(problem, method, spec)
    row_threads = min(gradient_seconds / MIN_GRADIENT_SECONDS, method.batch_size / MIN_ROWS_PER_THREAD)
    stage_threads = _estimate_stage_seconds(problem, method, spec) / MIN_STAGE_SECONDS
    return spec, max(1, min(max_threads, int(max(row_threads, stage_threads))))


def _estimate_stage_seconds(problem: Problem, method: Method, spec: KernelSpec) -> float:
    """Return the seconds per update of a rule's stages. The backend estimates an element-wise rule."""
    if spec.rule.is_elementwise:
        return 0
    plan = plan_fusion(spec.rule, NOMINAL_VECTOR_BYTES // problem.values.itemsize)
    return plan.estimate_seconds(method.option_values, problem.values.itemsize)


def get_unsupported_reason(problem: Problem, method: Method) -> str | None:
    """Return why `method` cannot train `problem`, or None. Raise MemoryError if it would not fit."""
    backend, itemsize = select_backend(problem.model), problem.values.itemsize
    if reason := backend.get_unsupported_reason(method):
        return reason
    if method.rule.requires_hidden_layer and not problem.model.hidden:
        return f"{method.rule.name} needs a hidden layer, but the model is linear. Set hidden, or use adamw."
    # Parameters, initial values, gradient, a snapshot and the rule's states; then the float64 weight
    # vectors and two index tables.
    graph, spec = method.rule.graph, create_spec(problem)
    bytes_per_weight = (4 + graph.state_count) * itemsize + (40 if method.average else 32)
    bytes_per_weight += 0 if graph.starts_at_zero else 24 * graph.state_count  # copies of the initial states
    required_bytes = backend.estimate_memory_bytes(problem, spec, bytes_per_weight)
    if method.rule.residual_storage is not ResidualStorage.NEVER:
        required_bytes += problem.row_count * problem.output_count * itemsize

    def require_memory(byte_count: int) -> None:
        if byte_count > MIN_CHECKED_BYTES:
            cpu.require_memory(byte_count, f"Training {problem.model.size:,} weights with {method.rule.name}")

    require_memory(required_bytes)  # before tracing, which allocates the states
    try:
        graph = method.rule.trace(problem.model, problem.is_sparse)
    except RuleError as error:
        return str(error)
    if not graph.is_elementwise:
        require_memory(required_bytes + plan_fusion(graph, spec.lanes).workspace_size * itemsize)
    return None


def get_slow_path_reason(problem: Problem, method: Method) -> str | None:
    """Return why an update of `method` is far slower than one of plain SGD, or None if it is not."""
    if not problem.is_sparse or not select_training_kernel(problem, method)[0].updates_all_weights:
        return None
    sgd_seconds = update_seconds(problem, Method(method.batch_size, 1e-30))
    if update_seconds(problem, method) < SLOW_PATH_FACTOR * sgd_seconds:
        return None
    nonzero_count = method.partition_rows(problem.row_count).max_size * problem.values_per_row
    return (
        f"{method.rule.name} updates the weights of all {problem.feature_count:,} features on every update, "
        f"while a batch has only about {nonzero_count:,.0f} nonzero values; use a larger batch size"
    )


def update_seconds(problem: Problem, method: Method) -> float:
    """Return the seconds of one update on a nominal core, estimated from shapes to a factor of about 2."""
    spec, _ = select_training_kernel(problem, method)
    seconds = select_backend(problem.model).estimate_update_seconds(problem, method, spec)
    return seconds + _estimate_stage_seconds(problem, method, spec)


def score_seconds(problem: Problem) -> float:
    """Return the seconds of evaluating one weight vector on a nominal core, estimated from shapes."""
    return select_backend(problem.model).estimate_evaluation_seconds(problem)
