"""Input as users bring it."""

import numpy as np
import pytest
from compiling import output_of, start_python
from numpy.testing import assert_array_equal

import axfuse as af


@pytest.fixture(scope="module", params=[(3, 5), (150, 200)], ids=["copied", "used in place"])
def clean(request):
    return np.arange(np.prod(request.param), dtype="float32").reshape(request.param)


@pytest.fixture(scope="module")
def double():
    x = af.placeholder({"H": None, "W": None}, name="image")
    return af.executor(x * 2, x)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def at_offset(offset):
    return lambda array: np.frombuffer(bytes(offset) + array.tobytes(), array.dtype, offset=offset).reshape(array.shape)


FORMS = {
    "list": np.ndarray.tolist,
    "list of rows": list,
    "float64": lambda array: array.astype("float64"),
    "integers": lambda array: array.astype("uint16"),
    "Fortran order": np.asfortranarray,
    "negative strides": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "big-endian": lambda array: array.astype(">f4"),
    "unaligned": at_offset(1),
    "aligned only to its elements": at_offset(4),
    "memoryview": memoryview,
    "masked nowhere": np.ma.array,
    "torch": lambda array: pytest.importorskip("torch").tensor(array),
    "torch, transposed": lambda array: pytest.importorskip("torch").tensor(array.T.copy()).T,
}


@pytest.mark.parametrize("form", FORMS)
def test_gives_the_clean_result(form, clean, double):
    assert_array_equal(double(FORMS[form](clean)), clean * 2, strict=True)
    w = af.variable(FORMS[form](clean), ("H", "W"), dtype="float32")
    assert_array_equal(w.numpy(), clean, strict=True)


def test_memory_map(clean, double, tmp_path):
    np.save(tmp_path / "image.npy", clean)
    assert_array_equal(double(np.load(tmp_path / "image.npy", mmap_mode="r")), clean * 2)


def test_one_array_for_two_inputs(clean):
    a, b = (af.placeholder({"H": None, "W": None}) for _ in range(2))
    assert_array_equal(af.executor(a + af.flip(b, "H"), a, b)(clean, clean), clean + clean[::-1])


def test_an_array_that_changed_is_read_again(clean, double):
    array = clean.copy()
    double(array)
    array += 1
    assert_array_equal(double(array), array * 2)


def test_torch_tensors_that_numpy_cannot_view():
    torch, x = pytest.importorskip("torch"), af.placeholder({"A": 2}, name="x")
    run = af.executor(x * 2, x)
    with pytest.raises(af.Error, match=r'input "x".*detach'):
        run(torch.ones(2, requires_grad=True))
    with pytest.raises(af.Error, match='input "x"'):
        run(torch.ones(2, dtype=torch.bfloat16))


@pytest.mark.parametrize("scalar", [3, 3.0, np.float64(3), np.int8(3), np.array(3.0)])
def test_scalars(scalar):
    x = af.placeholder({})
    assert_array_equal(af.executor(x * 2, x)(scalar), np.float32(6), strict=True)


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        ("int32", [0.0, 1.0], "float64 values"),
        ("int32", [0, 2**31], "2147483648, which does not fit"),
        ("int64", [0, 2**70], "real numbers"),
        ("int64", np.array([0, 2**63], "uint64"), "does not fit"),
        ("uint8", [-1, 0], "-1, which does not fit"),
        ("bool", [0, 2], "does not fit"),
        ("float32", [1j, 2], "complex"),
        ("float32", ["1", "2"], "real numbers"),
        ("float32", None, "real numbers"),
        ("float32", [[1], [2, 3]], "array of numbers"),
        ("float32", np.ma.array([1, 2], mask=[0, 1]), "masked"),
        ("float32", af.full({"N": 2}, 1), "Tensor"),
        ("float32", [1, 2, 3], 'length 2 on "N"'),
        ("float32", [[1, 2]], r"\(N=2\), but got an array of shape \(1, 2\)"),
    ],
)
def test_a_lossy_or_wrong_input_is_named(dtype, given, message):
    x = af.placeholder({"N": 2}, dtype, name="labels")
    with pytest.raises(af.Error, match=f'input "labels".*{message}'):
        af.executor(x, x)(given)


def test_a_transposed_shape_is_recognised():
    x = af.placeholder({"N": None, "C": 3, "H": 8, "W": 8}, name="image")
    with pytest.raises(af.AxisError, match=r'input "image".*"C".*another order'):
        af.executor(x, x)(np.zeros((2, 8, 8, 3)))


def test_a_thread_may_outlive_the_main_one(tmp_path):
    script = f"""
        import threading

        def work():
            threading.main_thread().join()
            import axfuse as af

            x = af.placeholder({{"N": 2}})
            af.executor(x + 1, x).save({str(tmp_path / "f.axf")!r})
            print(af.load({str(tmp_path / "f.axf")!r})([1, 2]))

        threading.Thread(target=work).start()
    """
    assert "[2. 3.]" in output_of(start_python(script))
