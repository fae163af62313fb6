"""Samples in Parquet, Excel, HDF5 and MATLAB files, written by the usual libraries."""

import re
import sys
from zipfile import ZIP_DEFLATED, ZipFile

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from scipy.io import savemat

from fpgaexpr import Error
from fpgaexpr.samples import ReadOptions, read_labels, read_samples

X = np.random.default_rng(0).normal(size=(5, 3))
Y = np.array([0, 2, 1, 1, 0])
FRAME = pd.DataFrame(X, columns=["a", "b", "c"], index=[7, 3, 9, 1, 4])

pytestmark = pytest.mark.usefixtures("workspace")


def read(name, shape=(1, 3), columns=None, label_column=None):
    (rows,) = read_samples(name, {"x": shape}, ReadOptions.of(columns, label_column, None, None))
    return rows.reshape(len(rows), -1)


def refused(message, *args, **options):
    with pytest.raises(Error, match=re.escape(message)):
        read(*args, **options)


def save_table(frame, name):
    frame.to_parquet(name) if name.endswith("parquet") else frame.to_excel(name)
    return name


def save_hdf5(name, **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)
    return name


def save_matlab(name, version, **arrays):
    if version < 7.3:
        savemat(name, arrays, do_compression=True)
        return
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, array in arrays.items():
            file[key] = np.atleast_2d(array).T
            file[key].attrs["MATLAB_class"] = np.bytes_("double")
    with open(name, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
def test_a_table_is_read_as_csv_is(name):
    np.testing.assert_allclose(read(save_table(FRAME, name)), X, rtol=1e-15)  # without the index
    save_table(FRAME.assign(kind=Y, note="text"), name)
    np.testing.assert_allclose(read(name, columns=["c", "A", "b"]), X[:, [2, 0, 1]], rtol=1e-15)
    assert read_labels(name, ReadOptions(label_columns=("kind",))).ravel().tolist() == Y.tolist()
    refused("the row has 5 values, and the model takes 3", name)
    refused("'text' is not a number", name, columns=["a", "b", "note"])
    refused("the cell is empty", save_table(FRAME.mask(X[2, 1] == FRAME), name))


def test_a_sheet_must_be_named_if_several_hold_anything():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame().to_excel(book, sheet_name="blank")
        FRAME.to_excel(book, sheet_name="train", startrow=2, startcol=1, index=False)
        (-FRAME).to_excel(book, sheet_name="test set")
    refused("has the sheets ['train', 'test set']", "t.xlsx")
    np.testing.assert_allclose(read("t.xlsx:train"), X, rtol=1e-15)
    np.testing.assert_allclose(read("t.xlsx:test set"), -X, rtol=1e-15)


def test_a_dataset_is_found_by_the_inputs_name_or_must_be_named():
    np.testing.assert_array_equal(read(save_hdf5("d.h5", x=X, y=Y)), X)
    save_hdf5("d.h5", **{"train/rows": X, "test/rows": -X, "both": np.c_[Y, X]})
    refused("as in d.h5:both", "d.h5")
    np.testing.assert_array_equal(read("d.h5:/test/rows"), -X)
    np.testing.assert_array_equal(read("d.h5:both", label_column=1), X)
    save_hdf5("d.h5", jets=FRAME.to_records(index=False))
    np.testing.assert_array_equal(read("d.h5", columns=["c", "b", "a"]), X[:, ::-1])


@pytest.mark.parametrize("version", [7, 7.3])
def test_matlabs_arrays_are_read_as_matlab_shows_them(version):
    images = np.arange(24.0).reshape(2, 3, 4)
    save_matlab("d.mat", version, x=X, y=Y, turned=X.T, square=X[:3], images=images)
    np.testing.assert_array_equal(read("d.mat"), X)
    np.testing.assert_array_equal(read("d.mat:images", (1, 3, 4, 1)), images.reshape(2, 12))
    np.testing.assert_array_equal(read_labels("d.mat:y"), Y)
    refused("with the samples along its last axis", "d.mat:turned")
    refused("could be its rows or its columns", "d.mat:square")


def test_a_matlab_file_that_would_crash_scipy_is_refused(workspace):
    savemat("d.mat", {"x": X})
    data = bytearray((workspace / "d.mat").read_bytes())
    data[-X.nbytes - 8] = 0  # the type code of the numbers
    (workspace / "d.mat").write_bytes(data)
    refused("is damaged", "d.mat")


def test_an_hdf5_file_must_hold_its_own_data():
    save_hdf5("other.h5", x=X)
    refused("to another file", save_hdf5("d.h5", x=h5py.ExternalLink("other.h5", "x")))
    for settings, message in (
        ({"shape": (5, 3), "external": "other.h5"}, "in another file"),
        ({"shape": (5, 3), "chunks": (2, 3)}, "never written"),
        ({"shape": (10**12, 3), "chunks": (2, 3)}, "and the limit is"),
    ):
        with h5py.File("d.h5", "w") as file:
            file.create_dataset("x", dtype="f8", **settings)
        refused(message, "d.h5")


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused():
    with ZipFile("t.xlsx", "w", ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(40 << 20))
    refused("claims to unpack to", "t.xlsx")
    pyarrow.parquet.write_table(pa.table({"a": pa.nulls(20_000_000, pa.int8())}), "t.parquet")
    refused("cells, which is the limit", "t.parquet")


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.h5", "t.mat"])
def test_a_file_that_is_cut_short_is_refused(name, workspace):
    writers = {"t.h5": lambda: save_hdf5(name, x=X), "t.mat": lambda: save_matlab(name, 7, x=X)}
    writers.get(name, lambda: save_table(FRAME, name))()
    (workspace / name).write_bytes((workspace / name).read_bytes()[:-40])
    refused("is damaged", name)


@pytest.mark.parametrize(
    ("name", "module"), [("t.parquet", "pyarrow.parquet"), ("t.xlsx", "openpyxl"), ("t.h5", "h5py")]
)
def test_a_missing_library_is_named(name, module, workspace, monkeypatch):
    (workspace / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    refused(f"pip install {module.partition('.')[0]}", name)
