import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from product import X, cli, mlp_outputs

import fpgaexpr as fx
from fpgaexpr import Error, Notice
from fpgaexpr.samples import ReadOptions, read_labels, read_samples

ROWS = np.array([[5.1, -3.5, 1400.25, 0.002], [4.9, 3, 1.4, 0.2], [-4.7, 3.2, 1e-7, 25]])
CLEAN = "5.1,-3.5,1400.25,0.002\n4.9,3,1.4,0.2\n-4.7,3.2,1e-7,25\n"
HEADER = "length,width,mass,temp 2\n"
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))


def read(tmp_path, content, inputs=None, **reading):
    path = tmp_path / "samples.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_samples(path, inputs or {"x": (4,)}, ReadOptions(**reading))


SAVED = {
    "clean": CLEAN,
    "header": HEADER + CLEAN,
    "title and blank rows": "Readings; 3 May, 2024\n\n" + HEADER + CLEAN.replace("\n", "\n,,,\n"),
    "title alone": "Sensor log\n" + CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "Windows header": ("Länge,b,c,°C\n" + CLEAN).encode("cp1252"),
    "tabs": (HEADER + CLEAN).replace(",", "\t"),
    "semicolons and decimal commas": (HEADER + CLEAN).replace(",", ";").replace(".", ","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "savetxt": "# a b c d\n" + CLEAN.replace(",", "  "),
    "pandas": FRAME.to_csv(),
    "pandas, shuffled": FRAME.set_axis([17, 3, 8]).to_csv(),
    "pandas, dates": FRAME.set_axis(pd.date_range("2024-01-01", periods=3)).to_csv(),
    "pandas, named index": FRAME.rename_axis("id").to_csv(),
    "pandas, no header": FRAME.to_csv(header=False),
    "pandas, unnamed columns": pd.DataFrame(ROWS).to_csv(),
    "pandas, unnamed columns, no index": pd.DataFrame(ROWS).to_csv(index=False),
    "pandas, in Europe": pd.DataFrame(ROWS).to_csv(sep=";", decimal=","),
}


@pytest.mark.filterwarnings("ignore:the first column")
@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    np.testing.assert_array_equal(read(tmp_path, SAVED[form])[0], ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + CLEAN.replace("1.4", ""), "row 3, column 3: the cell is empty"),
        (CLEAN.replace("3.2", "NaN"), "row 3, column 2: 'NaN' is not a number"),
        (CLEAN.replace("5.1", ""), "row 1, column 1: the cell is empty"),
        (CLEAN.replace("-3.5", "abc"), "row 1, column 2: 'abc' is not a number"),
        ("NA,NA,NA,NA\n" + CLEAN, "row 1, column 1: 'NA' is not a number"),
        (CLEAN.replace(",0.2\n", "\n"), "row 2, column 4: the row has 3 values"),
        (CLEAN.replace(",25", ",25,1"), "row 3, column 5: the row has 5 values"),
        (CLEAN.replace("\n", ",1\n"), "row 1, column 5: the row has 5 values"),
        (FRAME.iloc[:, :3].to_csv(), "row 2, column 5: the row has 3 values"),
        ("1,234\t2\t3\t4\n", "row 1, column 1: the comma .* decimals or thousands"),
        ("400nm,410nm,420nm,430nm\n" + CLEAN, "row 1: '400nm' could be a title, or a number"),
        (HEADER, "no rows of 4 numbers"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_faulty_table_is_refused_by_row_and_column(tmp_path, content, message):
    with pytest.raises(Error, match=message):
        read(tmp_path, content)


def test_a_first_row_that_could_be_a_header_is_not_guessed(tmp_path):
    with pytest.raises(Error, match="could be a header or a sample"):
        read(tmp_path, "0,1\n0.5,0.25\n", {"x": (2,)})
    assert read(tmp_path, "0\n2\n1\n", {"labels": ()})[0].tolist() == [0, 2, 1]


SPECTRA = "0.125,0.25,0.5,0.25\n0.25,0.125,0.75,0.5\n" * 5
COUNTS = "4,1,0,2\n1,1,3,0\n"


@pytest.mark.parametrize(
    ("first", "rest"),
    [
        ("0,1,2,3", COUNTS),
        ("1,2,3,4", COUNTS),
        ("400,450,500,550", SPECTRA),
        ("401.5,449.2,503.9,551", SPECTRA),
        ("4000,3000,2000,1000", COUNTS),
    ],
)
def test_a_first_row_of_numbers_that_may_be_titles_needs_an_answer(tmp_path, first, rest):
    with pytest.raises(Error, match=r"(?s)could be a header or a sample.*--no-header"):
        read(tmp_path, f"{first}\n{rest}")
    (below,), (whole,) = (read(tmp_path, f"{first}\n{rest}", header=h) for h in (True, False))
    assert whole[0].tolist() == list(map(float, first.split(",")))
    np.testing.assert_array_equal(whole[1:], below)


def test_truth_values_are_numbers(tmp_path):
    (rows,) = read(tmp_path, "True,False,TRUE,0.5\nFalse,false,True,0.75\n")
    assert rows.tolist() == [[1, 0, 1, 0.5], [0, 0, 1, 0.75]]


WEATHER = "1,20.5,0.5,3.0,0\n2,21.5,0.0,4.0,1\n3,19.5,0.25,2.0,1\n"
TITLES = "day,temp,rain,wind,label\n"


@pytest.mark.parametrize("content", [TITLES + WEATHER, WEATHER, "0,1.5,2.5,3.5,1\n" + WEATHER])
def test_a_column_too_many_is_not_taken_for_an_index(tmp_path, content):
    with pytest.raises(Error, match=r"(?s)has 5 values, and the model takes 4.*--label-column"):
        read(tmp_path, content)


def test_columns_are_picked_by_title_or_by_number(tmp_path):
    rows = np.loadtxt(WEATHER.splitlines(), delimiter=",")
    (picked,) = read(tmp_path, TITLES + WEATHER, {"x": (2,)}, columns=("Wind", "day"))
    np.testing.assert_array_equal(picked, rows[:, [3, 0]])
    np.testing.assert_array_equal(
        read(tmp_path, WEATHER, columns=("1", "3-5"))[0], rows[:, [0, 2, 3, 4]]
    )
    np.testing.assert_array_equal(
        read(tmp_path, TITLES + WEATHER, label_columns=("label",))[0], rows[:, :4]
    )
    labels = read_labels(tmp_path / "samples.csv", ReadOptions(label_columns=("label",)))
    assert labels.ravel().tolist() == [0, 1, 1]
    with pytest.raises(Error, match=r"no column 'snow'.* 'day', 'temp'"):
        read(tmp_path, TITLES + WEATHER, {"x": (1,)}, columns=("snow",))
    with pytest.raises(Error, match="row 3: it has 6 values"):
        read(tmp_path, TITLES + WEATHER.replace("21.5", "21,5"), {"x": (1,)}, columns=("wind",))


def test_a_table_with_text_and_labels_compiles_and_verifies(workspace):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(kind=mlp_outputs(X).argmax(1))
    frame.assign(site="north, field 2")[["site", "kind", *"dcba"]].to_csv("log.csv")
    table = "log.csv", "--columns", "a,b,c,d", "--label-column", "kind"
    compiled = cli(
        "compile", "net.onnx", "--target", "c", "--max-drop", 1, "-o", "out", "--samples", *table
    )
    assert compiled.status == 0 and "600 of 600" in compiled.out
    assert (
        json.loads(cli("verify", "out", "--json", "--inputs", *table).out)["accuracy"]["accuracy"]
        == 1
    )
    options = {"columns": list("abcd"), "label_column": "kind", "max_drop": 1}
    assert repr(fx.compile(fx.load("net.onnx"), "c", samples="log.csv", **options)) in compiled.out


def test_columns_are_shared_among_inputs_in_order_or_by_name(tmp_path):
    first, second = read(tmp_path, CLEAN, {"a": (1, 3), "b": ()})
    assert first.shape == (3, 1, 3)
    np.testing.assert_array_equal(second, ROWS[:, 3])
    assert [x.item() for x in read(tmp_path, "b,a\n5,7\n", {"a": (), "b": ()})] == [7, 5]


def test_archives_go_by_name(tmp_path):
    np.savez(tmp_path / "x.npz", right=ROWS[:, :1], labels=[0], left=ROWS)
    left, right = read_samples(tmp_path / "x.npz", {"left": (4,), "right": (1,)})
    assert (left.shape, right.shape) == ((3, 4), (3, 1))
    with pytest.raises(Error, match="'other'"):
        read_samples(tmp_path / "x.npz", {"left": (4,), "other": (1,)})


@pytest.mark.parametrize("axes", [(0, 3, 1, 2), (0, 1, 2, 3)])
def test_images_take_the_models_layout_in_natural_order(tmp_path, axes):
    pixels = np.random.default_rng(0).integers(0, 256, (11, 4, 5, 3), np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{index}.PNG")
    (tmp_path / "._0.png").write_text("left by macOS")
    (tmp_path / "notes.txt").write_text("no image")
    expected = pixels.transpose(axes)
    with pytest.warns(Notice, match="0 to 1"):
        (rows,) = read_samples(tmp_path, {"x": expected.shape[1:]})
    np.testing.assert_allclose(rows, expected / 255)
    (rows,) = read_samples(tmp_path, {"x": expected.shape[1:]}, ReadOptions(pixel_range=(0, 255)))
    np.testing.assert_allclose(rows, expected)


def test_sixteen_bit_images_keep_their_depth(tmp_path):
    pixels = np.array([[0, 300, 65535], [1, 2, 40000]], np.uint16)
    Image.fromarray(pixels).save(tmp_path / "deep.png")
    (rows,) = read_samples(tmp_path, {"x": (1, 6)}, ReadOptions(pixel_range=(0, 65535)))
    np.testing.assert_allclose(rows.ravel(), pixels.ravel())


def test_transparent_pixels_are_refused_unless_the_model_takes_them(tmp_path):
    ink = np.zeros((2, 3, 4), np.uint8)
    ink[..., 3] = 255
    Image.fromarray(ink).save(tmp_path / "a.png")
    assert not read_samples(tmp_path, {"x": (6,)}, ReadOptions(pixel_range=(0, 1)))[0].any()
    ink[0, 0, 3] = 0
    Image.fromarray(ink).save(tmp_path / "a.png")
    with pytest.raises(Error, match="transparent"):
        read_samples(tmp_path, {"x": (6,)})
    assert read_samples(tmp_path, {"x": (2, 3, 4)}, ReadOptions(pixel_range=(0, 1)))[0].sum() == 5


def test_every_spelling_of_jpeg_is_read_and_python_sets_the_pixel_range(tmp_path):
    for level, suffix in enumerate(("jfif", "jpe", "jpeg", "JPG")):
        Image.new("L", (2, 2), 60 * level).save(tmp_path / f"{level}.{suffix}", "JPEG")
    program = fx.trace(lambda x: 2 * x, np.zeros(4))
    design = fx.compile(program, "c", samples=tmp_path, pixel_range=(0, 255), keep_samples=True)
    np.testing.assert_allclose(design.compiled.samples[0][:, 0], [0, 60, 120, 180], atol=1)
    (tmp_path / "4.heic").write_bytes(b"photo")
    with pytest.raises(Error, match=r"4\.heic .* cannot be read"):
        read_samples(tmp_path, {"x": (4,)})


def test_a_misfit_or_damaged_image_is_named(tmp_path):
    Image.new("L", (5, 4)).save(tmp_path / "a.png")
    with pytest.raises(Error, match=r"a\.png is 5 wide and 4 high"):
        read_samples(tmp_path, {"x": (1, 1, 5, 4)})
    (tmp_path / "b.png").write_bytes(b"\x89PNG")
    with pytest.raises(Error, match=r"b\.png is damaged"):
        read_samples(tmp_path, {"x": (1, 1, 4, 5)})


def test_a_missing_value_in_a_single_column_is_no_blank_row(tmp_path):
    path = tmp_path / "x.csv"
    path.write_text('level\n1.5\n\n""\n3.5\n')  # as pandas writes NaN
    with pytest.raises(Error, match="row 4, column 1: the cell is empty"):
        read_samples(path, {"x": (1,)})
