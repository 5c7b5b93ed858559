"""The built-in datasets. Downloads use a loopback server with small mock datasets."""

import gzip
import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from gdbench.config import DataSpec
from gdbench.data import datasets, prepare_dataset
from gdbench.errors import InputError

CLASSIC = {"rows": 42_000, "test_rows": 1000, "pca": 300, "ones_column": True}


@pytest.fixture
def server(monkeypatch, encode_idx):
    """Serves `.files` and logs `.requests`. Every dataset's first mirror returns 404."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_response(200 if self.path in server.files else 404)
            self.end_headers()
            self.wfile.write(server.files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = {}, []
        base, remote_datasets = f"http://127.0.0.1:{server.server_port}", {}
        for intensity, name in enumerate(datasets.REMOTE_DATASETS, 1):
            contents = [encode_idx(np.full((6, 2, 2), 51 * intensity)), encode_idx(np.arange(6) % 3)] * 2
            for file, content in zip(datasets.IDX_FILE_NAMES, contents, strict=True):
                server.files[f"/{name}/{file}.gz"] = gzip.compress(content)
            checksums = tuple(hashlib.sha256(content).hexdigest() for content in contents)
            remote_datasets[name] = datasets.RemoteDataset((f"{base}/gone/", f"{base}/{name}/"), checksums)
        monkeypatch.setattr(datasets, "REMOTE_DATASETS", remote_datasets)
        monkeypatch.delenv("GDBENCH_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def load_first_pixel(name, **options):
    return round(prepare_dataset(DataSpec(source=name, **options), "float64").X[0, 0], 6)


def test_datasets_are_downloaded_once_and_cached_separately(server):
    assert (load_first_pixel("mnist"), load_first_pixel("fashion-mnist")) == (0.2, 0.4)
    server.requests.clear()
    assert (
        load_first_pixel("mnist"),
        load_first_pixel("fashion-mnist"),
        load_first_pixel("mnist", seed=1),
    ) == (0.2, 0.4, 0.2)
    assert not server.requests


@pytest.mark.parametrize("defect", ["missing", "other set", "truncated", "error page", "no server"])
def test_failed_download_reports_the_download_directory(server, cache_directory, defect):
    path = "/mnist/train-images-idx3-ubyte.gz"
    valid_content = server.files.pop(path)
    wrong_content = server.files[path.replace("mnist", "fashion-mnist")]
    if content := {"other set": wrong_content, "truncated": valid_content[:-9], "error page": b"<html>"}.get(
        defect
    ):
        server.files[path] = content
    if defect == "no server":
        server.shutdown()
        server.server_close()
    with pytest.raises(InputError, match=r"Cannot download mnist.*t10k-labels.*GDBENCH_DATA") as error_info:
        load_first_pixel("mnist")
    directory = cache_directory / "downloads" / "mnist"
    assert str(directory) in str(error_info.value)
    assert not list(directory.iterdir())

    for file in datasets.IDX_FILE_NAMES:
        (directory / f"{file}.gz").write_bytes(
            valid_content if file in path else server.files[f"/mnist/{file}.gz"]
        )
    assert load_first_pixel("mnist") == 0.2


def test_corrupt_download_is_fetched_again(server, cache_directory):
    load_first_pixel("mnist")
    (cache_directory / "downloads" / "mnist" / f"{datasets.IDX_FILE_NAMES[0]}.gz").write_bytes(b"")
    assert load_first_pixel("mnist", seed=1) == 0.2


def test_download_works_without_cache_directory(server, cache_directory):
    cache_directory.write_text("not a directory")
    assert load_first_pixel("mnist") == 0.2


def test_data_directory_takes_precedence_and_is_verified(server, write_file, tmp_path, monkeypatch):
    monkeypatch.setenv("GDBENCH_DATA", str(tmp_path))
    for file in datasets.IDX_FILE_NAMES:
        content = gzip.decompress(server.files[f"/mnist/{file}.gz"])
        write_file(f"mnist/{file}.gz", gzip.compress(content, 1))
        write_file(f"fashion-mnist/{file}", content)
    assert load_first_pixel("mnist") == 0.2
    with pytest.raises(InputError, match="does not belong to fashion-mnist"):
        load_first_pixel("fashion-mnist")
    assert not server.requests


def assert_classic_preprocessing(data, rows):
    assert (data.X.shape, data.X_test.shape, data.output_count) == ((rows, 301), (1000, 301), 10)
    X = data.X.astype(float)
    np.testing.assert_allclose(X.T @ X / rows, np.eye(301), atol=1e-4)
    assert len(set(data.y[:100])) == len(set(data.y_test)) == 10
    nearest_mean = (data.X_test @ X.T @ np.eye(10)[data.y.astype(int)]).argmax(1)
    assert (nearest_mean != data.y_test).mean() < 0.2


def test_classic_preprocessing_whitens_bundled_sample():
    assert_classic_preprocessing(prepare_dataset(DataSpec(**CLASSIC), "float32"), 4000)


def test_classic_preprocessing_whitens_mnist():
    directory = Path(os.environ.get("GDBENCH_DATA", ""), "mnist")
    if not all((directory / f"{file}.gz").exists() for file in datasets.IDX_FILE_NAMES):
        pytest.skip("needs MNIST under GDBENCH_DATA")
    assert_classic_preprocessing(prepare_dataset(DataSpec(source="mnist", **CLASSIC), "float32"), 41_000)


def test_scaling_the_plane_changes_only_the_features_units():
    scaled, raw = (
        prepare_dataset(DataSpec(source="plane", scale=s), "float64") for s in ("standard", "none")
    )
    np.testing.assert_allclose(raw.X.std(axis=0), [1, 4])
    np.testing.assert_allclose(scaled.X, (raw.X - raw.X.mean(axis=0)) / raw.X.std(axis=0), atol=1e-12)
    np.testing.assert_array_equal(scaled.y, raw.y)
    assert scaled.digest != raw.digest
