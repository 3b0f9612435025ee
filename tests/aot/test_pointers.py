"""What an emitted header does with pointers whose sizes it is not told. Each truth is a closed form."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from .library import Library, Refused

SOURCE = Path(__file__).with_name("kernels.cu")
GRADIENTS = {
    "product": [SOURCE, "product"],
    "rows": [SOURCE, "rows", "--with", "stride=4", "width=4"],
    "look_up": [SOURCE, "look_up"],
    "exactly": [SOURCE, "look_up", "--deterministic"],
    "optional": [SOURCE, "optional", "--block=32"],
    "through_scratch": [SOURCE, "through_scratch", "--wrt=y,x"],
    "within": [SOURCE, "within<double>"],
    "within_halves": [SOURCE, "within<__half>"],
    "stencil": [SOURCE, "stencil", "--block=32"],
    "pairs": [SOURCE, "pairs", "--block=32"],
    "crowded": [SOURCE, "look_up", "--with", "x=40", "n=300000", "--grid=1172", "--block=256"],
    "halves": [SOURCE, "halves"],
    "iterate": [SOURCE, "iterate"],
    "limited": [SOURCE, "iterate", "--scratch-limit=64"],
    "one_block": [SOURCE, "last_reads_all"],
}
N = 100
X, SEED = np.linspace(0.5, 2, N), np.cos(np.arange(N))
TABLE = np.arange(N, dtype=np.int32) * 7 % 40


@pytest.fixture(scope="module")
def built():
    libraries = {}
    yield libraries
    for library in libraries.values():
        library.__exit__()


@pytest.fixture
def library(built, nvcc, tmp_path):
    if nvcc[0] not in built:
        built[nvcc[0]] = Library(nvcc, tmp_path, GRADIENTS)
    return built[nvcc[0]]


def apart(library, *arrays, sized=False):
    return [library.put(array, sized=sized)[0] for array in arrays]


LAYOUTS = {
    "apart": apart,
    "together": lambda library, *arrays: library.put(*arrays),
    "sized": lambda library, *arrays: library.put(*arrays, sized=True),
}
layouts = pytest.mark.parametrize("put", LAYOUTS.values(), ids=LAYOUTS)


def check(library, pointer, expected):
    np.testing.assert_allclose(library.get(pointer), expected, rtol=1e-12, atol=1e-12)


@layouts
def test_it_adds_to_what_is_read_and_zeroes_what_is_overwritten(library, put):
    y, a, b, d_y, d_a, d_b, d_s = put(library, X, X, 2 * X, SEED, X, 0 * X, np.ones(1))
    assert library.execute("product", 4, 32, y, a, b, 3.0, N - 1, d_y, d_a, d_b, d_s) != "general"
    seed = np.append(SEED[:-1], 0)
    for pointer, expected in ((y, X), (d_y, SEED - seed), (d_a, X + 6 * X * seed), (d_b, 3 * X * seed)):
        check(library, pointer, expected)
    check(library, d_s, 1 + 2 * X**2 @ seed)


def test_an_input_passed_twice_gets_both_gradients(library):
    y, x, d_y, d_x, d_s = apart(library, X, X, SEED, 0 * X, np.zeros(1))
    shifted, d_shifted = (pointer._replace(address=pointer.address + 8) for pointer in (x, d_x))
    assert library.execute("product", 4, 32, y, x, shifted, 1.0, N - 1, d_y, d_x, d_shifted, d_s) == "general"
    check(library, d_x, np.append(X[1:] * SEED[:-1], 0) + np.append(0, X[:-1] * SEED[:-1]))


@pytest.mark.parametrize("shift", [0, 1, N - 1])
def test_an_output_that_overlaps_an_input_is_refused(library, shift):
    whole, d_y, d_a, d_b, d_s = apart(library, np.ones(2 * N), SEED, X, X, np.zeros(1))
    y = whole._replace(address=whole.address + 8 * shift)
    with pytest.raises(Refused, match="'y' overlaps 'a', and 'y' is written"):
        library.execute("product", 4, 32, y, whole, whole, 1.0, N, d_y, d_a, d_b, d_s)
    check(library, d_y, SEED)


def test_an_overlap_that_only_the_data_show_is_refused(library):
    x, y, d_y, d_x = library.put(X[:40], X, SEED, 0 * X)
    near, far = apart(library, TABLE, TABLE + 1)
    with pytest.raises(Refused, match="'y' overlaps 'x'"):
        library.execute("look_up", 4, 32, y, x, far, N, d_y, d_x)
    library.execute("look_up", 4, 32, y, x, near, N, d_y, d_x)
    check(library, d_x, np.bincount(TABLE, 2 * X[TABLE] * SEED, N))


def test_bad_adjoints_and_launches_are_refused(library):
    y, x, table, d_y, d_x, short = apart(library, X, X, TABLE, SEED, X, X[:50], sized=True)
    for block, adjoints, message in (
        (32, (d_y, None), "the adjoint of 'x' is a null pointer"),
        (32, (d_y, x), "'x' overlaps the adjoint of 'x'"),
        (32, (d_y, d_y), "the adjoint of 'y' overlaps the adjoint of 'x'"),
        (32, (d_y, short), "the adjoint of 'x' has 400 bytes, and needs 800"),
        ((64, 32), (d_y, d_x), r"a block of \(64, 32, 1\) threads cannot be launched"),
    ):
        with pytest.raises(Refused, match=f"the gradient of look_up: {message}"):
            library.execute("look_up", 4, block, y, x, table, N, *adjoints)
    assert library.execute("look_up", 0, 32, y, x, table, N, d_y, d_x) == "none"
    check(library, d_y, SEED)


@pytest.mark.parametrize(("stride", "width"), [(4, 4), (5, 4), (3, 4), (0, 4), (1, 9), (9, 9)])
def test_a_variant_runs_only_where_its_conditions_hold(library, stride, width):
    data = np.sin(np.arange(10 * N))
    y, x, d_y, d_x = apart(library, X, data, SEED, 0 * data)
    variant = library.execute("rows", 4, 32, y, x, stride, width, N, d_y, d_x)
    assert (variant == "general") == (stride < width)
    places = (np.arange(N)[:, None] * stride + np.arange(width)).ravel()
    check(library, d_x, np.bincount(places, 2 * data[places] * SEED.repeat(width), data.size))


@pytest.mark.parametrize("together", [False, True])
def test_a_gather_reaches_back_from_a_pointer(library, together):
    y, x, d_y, d_x = (library.put if together else partial(apart, library))(X, X, SEED, 0 * X)
    inner, d_inner = (pointer._replace(address=pointer.address + 8) for pointer in (x, d_x))
    assert library.execute("stencil", 4, 32, y, inner, N - 2, d_y, d_inner).endswith("tuned")
    check(library, d_x, np.pad(SEED[:-2] * X[2:], (0, 2)) + np.pad(SEED[:-2] * X[:-2], (2, 0)))


@pytest.mark.parametrize("skipped", [0, 1])
def test_wide_accesses_need_aligned_pointers(library, skipped):
    y, x, d_y, d_x = apart(library, X, X, SEED, 0 * X)
    variant = library.execute("pairs", 2, 32, y, x, 49, d_y, d_x._replace(address=d_x.address + 8 * skipped))
    assert variant.endswith("wide") != bool(skipped)
    check(library, d_x, np.pad(SEED[:49].repeat(2) * X[np.arange(98) ^ 1], (skipped, 2 - skipped)))


@pytest.mark.parametrize("sized", [False, True])
def test_a_variant_for_a_small_array_needs_its_size(library, sized):
    table, ones = TABLE.repeat(3000), np.ones(3000 * N)
    y, x, indices, d_y, d_x = apart(library, ones, X[:40], table, ones, np.zeros(40), sized=sized)
    assert library.execute("crowded", 1172, 256, y, x, indices, len(table), d_y, d_x).endswith("sized") == sized
    check(library, d_x, np.bincount(table) * 2 * X[:40])


def test_a_null_pointer_needs_no_adjoint(library):
    y, x, bias, d_y, d_x, d_bias = apart(library, X, X, np.full(1, 3.0), SEED, 0 * X, np.zeros(1))
    assert library.execute("optional", 4, 32, y, x, bias, N, d_y, d_x, d_bias).endswith("tuned")
    check(library, d_bias, X @ SEED)
    library.execute("optional", 4, 32, y, x, None, N, *apart(library, SEED), d_x, None)
    check(library, d_x, 4 * SEED)


@layouts
def test_an_array_that_values_pass_through_is_copied(library, put):
    y, scratch, x, d_y, d_x = put(library, X, -X, X, SEED, 0 * X)
    library.execute("through_scratch", 1, N, y, scratch, x, 0, N, d_y, d_x)
    other = np.arange(N) ^ 1
    seed = SEED * (X[other] > 1)
    check(library, d_x, seed * X[other] ** 2 + 2 * X * (seed * X)[other])
    check(library, scratch, -X)


def test_a_copied_array_must_start_at_its_pointer(library):
    y, scratch, x, d_y, d_x = apart(library, X, X, X, SEED, X)
    inner = scratch._replace(address=scratch.address + 16)
    with pytest.raises(Refused, match="'scratch' is used at negative indices"):
        library.execute("through_scratch", 1, N, y, inner, x, -2, N, d_y, d_x)
    check(library, d_y, SEED)


@layouts
def test_exact_sums_leave_the_neighbours_alone(library, put):
    y, x, d_y, d_x, neighbour, table = put(library, X, X[:40], SEED, np.zeros(40), np.full(4, -0.0), TABLE)
    library.execute("exactly", 4, 32, y, x, table, N, d_y, d_x)
    check(library, d_x, np.bincount(TABLE, 2 * X[TABLE] * SEED))
    assert np.signbit(library.get(neighbour)).all()


@layouts
def test_halves_are_summed_in_float(library, put):
    count, ones = 3000, np.ones(3000, np.float16)
    table, y, x, d_y, d_x = put(library, np.ones(count, np.int32), ones, ones[:2], ones, 0 * ones[:2])
    library.execute("halves", 12, 256, y, x, table, count, d_y, d_x)
    assert library.get(d_x).tolist() == [0, count]


def test_one_pointer_may_serve_two_parts_of_an_array_unless_its_adjoint_is_rewritten_whole(library):
    x, d_x = apart(library, X, SEED)
    library.execute("within", 1, 32, x, x, 50, 20, d_x, d_x)
    check(library, d_x, np.r_[np.zeros(20), SEED[20:50], SEED[50:60] + SEED[:20:2] + SEED[1:20:2], SEED[60:]])
    x, d_x = apart(library, X.astype(np.float16), SEED.astype(np.float16))
    with pytest.raises(Refused, match="'y' overlaps 'x'"):
        library.execute("within_halves", 1, 32, x, x, 50, 20, d_x, d_x)


def test_more_blocks_than_measure_are_measured(library):
    y, x, d_y, d_x, d_s = library.put(*[np.ones(5000)] * 4, np.zeros(1))
    with pytest.raises(Refused, match="'y' overlaps 'a'"):
        library.execute("product", 5001, 1, y, x, x, 1.0, 5001, d_y, d_x, d_x, d_s)
    library.execute("product", 5001, 1, y, x, x, 1.0, 5000, d_y, d_x, d_x, d_s)
    check(library, d_x, np.full(5000, 3))


def test_scratch_for_a_long_loop_and_its_limit(library):
    y, x, d_y, d_x = apart(library, X, X, SEED, 0 * X)
    with pytest.raises(Refused, match="scratch_limit is 64 bytes, and this gradient needs at least"):
        library.execute("limited", 4, 32, y, x, 300, N, d_y, d_x)
    library.execute("iterate", 4, 32, y, x, 300, N, d_y, d_x)
    value, slope = X, SEED
    for _ in range(300):
        value, slope = value * (1 + 0.001 * value), slope * (1 + 0.002 * value)
    check(library, d_x, slope)


def test_blocks_that_communicate_are_refused_but_one_is_not(library):
    y, partial, x, d_y, d_partial, d_x = apart(library, X, X, X, SEED, 0 * X, 0 * X)
    with pytest.raises(Refused, match="launch one block"):
        library.execute("one_block", 2, 1, y, partial, x, d_y, d_partial, d_x)
    library.execute("one_block", 1, 1, y, partial, x, d_y, d_partial, d_x)
    assert library.get(d_x)[0] == 2 * X[0] * SEED[0]
