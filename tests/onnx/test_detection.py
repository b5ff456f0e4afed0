"""What detection models do with images of any size, and with the boxes that survive."""

import numpy as np
import pytest

IMAGES = [(13, 19), (7, 7), (25, 10), (12, 30)]


@pytest.mark.parametrize(
    "node",
    [
        'Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, , , size)',
        "Resize (x, , , size)",
        "Resize (x, , scales)",
        'GridSample <padding_mode = "reflection", align_corners = 1> (x, grid)',
        'GridSample <mode = "cubic", padding_mode = "border"> (x, grid)',
        "RoiAlign <output_height = 2, output_width = 3, sampling_ratio = 2> (x, boxes, images)",
        "RoiAlign <output_height = 2, output_width = 3> (x, boxes, images)",
    ],
)
def test_one_program_samples_images_of_any_size(node, model, agrees, normal):
    proto = model(
        f"g (float[2, 3, H, W] x, float[2, 3, P, Q] z, float[4, 4] boxes) => (y) {{ size = Shape (z) y = {node} }}",
        grid=normal(2, 4, 5, 2),
        images=np.array([0, 1, 1, 0]),
        scales=np.array([1, 1, 3, 0.5], "float32"),
    )

    def feeds(own, other):
        boxes = np.sort(abs(normal(4, 2, 2)) * own[0], 1).reshape(4, 4)
        return {"x": normal(2, 3, *own), "z": normal(2, 3, *other), "boxes": boxes}

    assert agrees(proto, *map(feeds, IMAGES, IMAGES[::-1])).compilations == 1


def test_suppression_of_any_number_of_boxes_without_a_limit(model, agrees, normal):
    proto = model(
        "g (float[1, N, 4] b, float[1, 1, N] s) => (y) { y = NonMaxSuppression (b, s, most, overlap) }",
        most=np.array([2**63 - 1]),
        overlap=np.array([0.5], "float32"),
    )
    agrees(proto, *({"b": normal(1, count, 4), "s": normal(1, 1, count)} for count in (161, 30)))


@pytest.mark.parametrize(
    "tail",
    [
        """y = If (none) <
            then_branch = t () => (empty) { empty = Constant <value = int64[1, 0] {}> () },
            else_branch = e () => (again) { positive = Greater (kept, nothing) again = NonZero (positive) }
        >""",
        """sizes = Add (count, one)  region = Constant <value = float[2] {0.25, 0.75}> ()
        y = Resize <coordinate_transformation_mode = "tf_crop_and_resize"> (scores, region, , sizes)""",
    ],
    ids=["branch", "pinned"],
)
def test_a_new_count_does_not_compile_the_network_again(tail, model, agrees, normal, compiled):
    proto = model(
        f"""g (float[N, 8] x) => (y) {{
            scores = MatMul (x, w)
            high = Greater (scores, least)
            kept = Compress (scores, high)
            count = Shape (kept)
            none = Equal (count, zero)
            {tail}
        }}""",
        w=abs(normal(8)),
        least=np.array(1, "float32"),
        nothing=np.array(2, "float32"),
        zero=np.array(0),
        one=np.array(1),
    )
    session = agrees(proto, *({"x": x} for x in (normal(30, 8), -abs(normal(20, 8)), normal(50, 8))))
    assert sum('tensor "w"' in str(made().program.origins) for made in compiled) == 1
    assert session.compilations <= 6
