"""What a failed download or another system's editor leaves in place of a file."""

import numpy as np
import onnx
import pytest

import propfan
from support import parse_model, random_array

MODEL = parse_model("g (float[N, 4] x) => (float[N, 4] y) { y = Add(x, w) }", {"w": random_array(1, 4, seed=0)})
LEFT_BEHIND = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 16\n",
    "HTML page": b"<!doctype html>\r\n<html><body>Sign in</body></html>".ljust(4096),
}


@pytest.mark.parametrize("what", LEFT_BEHIND)
def test_every_kind_of_file_names_a_failed_download(cli, tmp_path, what):
    onnx.save(MODEL, tmp_path / "model.onnx")
    split = onnx.load(tmp_path / "model.onnx")
    onnx.save(split, tmp_path / "split.onnx", save_as_external_data=True, size_threshold=0, location="file")
    (tmp_path / "file").write_bytes(LEFT_BEHIND[what])
    for arguments in [
        ("split.onnx",),
        ("model.onnx", "--inputs", "file"),
        ("model.onnx", "--input", "x=file"),
        ("model.onnx", "--precision", "int8", "--calibration-cache", "file"),
    ]:
        assert what in cli("run", *arguments, status=2).stderr
    with pytest.raises(propfan.Error, match=what):
        propfan.load(tmp_path / "file")


TABLE = "TRT-8600-EntropyCalibration2\nx: 3c010a14\na:b: 3d7e0b3f\n"
SPELLINGS = {
    "CRLF": TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "byte order mark": "\ufeff" + TABLE,
    "blank lines": "\n \n" + TABLE.replace("\n", "\n\n"),
    "upper case": TABLE.replace("3c010a14", "3C010A14"),
    "no last newline": TABLE.rstrip(),
    "spaces at the ends": TABLE.replace("\n", " \t\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_a_calibration_cache(tmp_path, spelling):
    (tmp_path / "table").write_bytes(SPELLINGS[spelling].encode())
    highest = {name: found[1] for name, found in propfan.read_calibration(tmp_path / "table").items()}
    scales = np.uint32([0x3C010A14, 0x3D7E0B3F]).view(np.float32)
    assert highest == pytest.approx({"x": 127 * scales[0], "a:b": 127 * scales[1]})


def test_a_table_in_utf_16_is_named(tmp_path):
    (tmp_path / "table").write_text(TABLE, "utf-16")
    with pytest.raises(propfan.Error, match="UTF-16"):
        propfan.read_calibration(tmp_path / "table")


def test_the_library_notices_a_missing_batch_axis():
    with pytest.raises(propfan.Error, match="batch axis seems to be missing"):
        propfan.build(MODEL, device="reference").run({"x": random_array(4)})
