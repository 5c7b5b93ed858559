"""Sample weights in every type of kernel, and the rejection of invalid sparse indices."""

import numpy as np
import pytest
from scipy import sparse

import gdkernels as gk
import network_reference
import reference

ROW_COUNT, FEATURE_COUNT = 75, 200
COUNTS = np.random.default_rng(0).integers(0, 4, ROW_COUNT)


@pytest.mark.parametrize("matrix_type", [sparse.csr_array, sparse.csc_matrix, sparse.bsr_array])
@pytest.mark.parametrize(
    ("attribute", "values"),
    [
        ("indptr", [0, 50_000_000, 2, 3, 4]),
        ("indptr", [0, 50_000_000, 0, 0, 0]),
        ("indptr", [-9, 1, 2, 3, 4]),
        ("indptr", [0, 1, 2, 3, 99]),
        ("indptr", [0, 1, 4]),
        ("indices", [0, 1, 2, 4]),
        ("indices", [0, -1, 2, 3]),
        ("indices", [0, 1, 2, 2**32]),
        ("indices", [0, 1]),
    ],
)
def test_invalid_compressed_indices_raise_value_error(matrix_type, attribute, values):
    X = matrix_type(np.eye(4))
    setattr(X, attribute, np.array(values))
    with pytest.raises(ValueError, match="sparse matrix"):
        gk.validate_csr(X)


def test_invalid_coo_coordinates_raise_value_error():
    X = sparse.coo_array(np.eye(4))
    X.row[1] = 50_000_000
    with pytest.raises(ValueError, match="outside its shape"):
        gk.validate_csr(X)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_valid_formats_convert_to_csr(sparse_format):
    X = np.arange(24.0).reshape(4, 6) % 3
    np.testing.assert_array_equal(gk.validate_csr(sparse.csr_array(X).asformat(sparse_format)).toarray(), X)


def create_problem(
    loss, hidden=(), is_sparse=False, dtype=np.float64, sample_weight=COUNTS, rows=slice(None)
):
    output_count = reference.LOSSES[loss].outputs
    X, y = reference.generate_data(ROW_COUNT, FEATURE_COUNT, output_count, loss, dtype, density=0.02)
    model = gk.Model(FEATURE_COUNT, output_count, hidden)
    return gk.Problem(
        sparse.csr_array(X[rows]) if is_sparse else X[rows],
        y[rows],
        gk.LOSSES[loss],
        model,
        0.1,
        sample_weight,
    )


def create_weights(model):
    return np.random.default_rng(1).normal(0, 0.2, model.size)


@pytest.mark.parametrize(
    ("loss", "hidden", "is_sparse", "rule", "batch_size"),
    [
        ("softmax", (), False, "sgd", 1),
        ("softmax", (), False, "adam", 70),
        ("huber", (), False, "saga", 1),
        ("poisson", (), False, "svrg", 8),
        ("softmax", (), True, "sgd", 3),
        ("logistic", (), True, "saga", 1),
        ("squared", (), True, "svrg", 1),
        ("logistic", (), True, "momentum", 1),
        ("softmax", (7,), False, "sgd", 1),
        ("squared", (7,), True, "sgd", 8),
        ("logistic", (7,), False, "adam", 70),
    ],
)
def test_weighted_run_matches_reference(monkeypatch, loss, hidden, is_sparse, rule, batch_size):
    problem, method = create_problem(loss, hidden, is_sparse), gk.Method(batch_size, 0.01, gk.RULES[rule])
    model, initial_weights = problem.model, create_weights(problem.model)
    descent, orders = gk.Descent(problem, method, initial_weights), []
    for epoch in (1, 2):
        descent.train_until(epoch * descent.updates_per_epoch)
        orders.append(descent.row_order)

    formulas = reference.LOSSES[loss]

    def compute_weighted_derivative(z, row_indices):
        rows = row_indices.astype(int)
        return COUNTS[rows] / COUNTS.mean() * formulas.derivative(z, problem.y[rows])

    # The reference receives row indices as its labels.
    monkeypatch.setitem(reference.LOSSES, loss, formulas._replace(derivative=compute_weighted_derivative))
    data = problem.X.toarray() if is_sparse else problem.X, np.arange(ROW_COUNT), loss
    if hidden:
        widths = (FEATURE_COUNT, *hidden, model.outputs)
        expected = network_reference.run_descent(
            *data, widths, initial_weights, orders, method, 0.1, True, None
        )
    else:
        expected = reference.run_descent(*data, model.to_solver_format(initial_weights), orders, method, 0.1)
    np.testing.assert_allclose(model.to_solver_format(descent.weights), expected[-1], atol=1e-9)


@pytest.mark.parametrize(
    ("loss", "hidden", "is_sparse"),
    [("softmax", (), False), ("squared", (), True), ("logistic", (7,), False)],
)
def test_integer_weights_evaluate_as_repeated_rows(loss, hidden, is_sparse):
    weighted = create_problem(loss, hidden, is_sparse, np.float32)
    repeated = create_problem(loss, hidden, is_sparse, np.float32, None, np.arange(ROW_COUNT).repeat(COUNTS))
    weights = create_weights(weighted.model)
    results = [
        np.concatenate([*gk.Evaluator(problem)(weights[None]), *gk.Objective(problem)(weights)], axis=None)
        for problem in (weighted, repeated)
    ]
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("loss", gk.LOSSES)
def test_weighted_constant_equals_constant_of_repeated_rows(loss):
    problem = create_problem(loss)
    expected = problem.loss.fit_constant(problem.y.repeat(COUNTS), problem.output_count)
    np.testing.assert_allclose(problem.loss.fit_constant(problem.y, problem.output_count, COUNTS), expected)


@pytest.mark.parametrize(
    "sample_weight", [COUNTS[1:], COUNTS - 1, COUNTS * 0, COUNTS + np.nan, COUNTS + np.inf]
)
def test_invalid_sample_weight_is_rejected(sample_weight):
    with pytest.raises(ValueError, match="sample_weight"):
        create_problem("squared", sample_weight=sample_weight)
