"""TensorRT's standard plugins, against ONNX Runtime's operators and against plain loops."""

import functools
import itertools

import numpy as np
import pytest
from plugin_models import assert_matches, check, check_in_fresh_process

import tempra
from support.cases import Case, build, f16, f32, i32, onnx_runtime
from tempra import plugins

IMAGE = f32["N", 4, "H", "W"]
REGIONS = {"x": f32[2, 3, "H", "W"], "r": f32["S", 4].between(-1, 12), "i": i32["S"].between(0, 2)}
POOLED = "output_height=2, output_width=3"
DEFORMED = {
    "x": f32["N", 4, 5, 6],
    "o": f32["N", 24, 3, 4],
    "m": f32["N", 12, 3, 4],
    "w": f32[6, 2, 3, 2].weight,
    "b": f32[6].weight,
}
SCALES = {"s": [1.0, 2.0, -1.0, 0.5], "b": [0.0, 1.0, 2.0, -3.0]}

# The plugin's node, the standard nodes that mean the same, and their tensors.
TWINS = {
    "instance normalization": (
        "InstanceNormalization_TRT<epsilon=0.01, scales=[1.0, 2.0, -1.0, 0.5], "
        'bias=float[4] {0, 1, 2, -3}, relu=1, alpha=0.25, plugin_version="3">(x)',
        "h = InstanceNormalization<epsilon=0.01>(x, s, b); y = LeakyRelu<alpha=0.25>(h)",
        {"x": IMAGE, **SCALES},
    ),
    "group normalization": (
        "GroupNormalizationPlugin<eps=0.01, num_groups=2>(x, s, b)",
        "GroupNormalization<epsilon=0.01, num_groups=2>(x, s, b)",
        {"x": IMAGE, **SCALES},
    ),
    "regions by default": (
        f"ROIAlign_TRT<{POOLED}, sampling_ratio=2>(x, r, i)",
        f"j = Cast<to=7>(i); y = RoiAlign<{POOLED}, sampling_ratio=2>(x, r, j)",
        REGIONS,
    ),
    "regions at their largest": (
        f"ROIAlign_TRT<{POOLED}, mode=0, spatial_scale=0.5, "
        "coordinate_transformation_mode=0>(x, r, i)",
        f'j = Cast<to=7>(i); y = RoiAlign<{POOLED}, mode="max", spatial_scale=0.5, '
        'coordinate_transformation_mode="output_half_pixel">(x, r, j)',
        REGIONS,
    ),
    "deformable convolution": (
        "mmcv.ModulatedDeformConv2d<stride=[2, 1], padding=[1, 0], dilation=[1, 2], group=2, "
        "deformable_group=2>(x, o, m, w, b)",
        "DeformConv<strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2], group=2, "
        "offset_group=2>(x, w, o, b, m)",
        DEFORMED,
    ),
}


@pytest.mark.parametrize(("plugin", "standard", "tensors"), TWINS.values(), ids=TWINS)
def test_it_means_what_the_standard_operator_does(plugin, standard, tensors, device):
    twin = Case(standard, **tensors)

    def reference(**given):
        return onnx_runtime(twin.model(), {name: given[name] for name in twin.inputs})["y"]

    check(Case(plugin, **tensors), reference, device)


def deformable_attention(v, shapes, starts, at, w):
    result = np.zeros((*w.shape[:3], v.shape[3]))
    for image, query, head, level, point in np.ndindex(w.shape):
        height, width = shapes[level]
        plane = v[image, starts[level] :][: height * width, head].reshape(height, width, -1)
        x, y = at[image, query, head, level, point].astype(float) * (width, height) - 0.5
        down, across = ((1 - abs(np.arange(n) - p)).clip(0) for n, p in [(height, y), (width, x)])
        sample = np.einsum("h,w,hwd->d", down, across, plane)
        result[image, query, head] += w[image, query, head, level, point] * sample
    return result.astype(v.dtype)


def test_deformable_attention(backend):
    kind = f32 if backend == "cpu" else f16
    case = Case(
        "MultiscaleDeformableAttnPlugin_TRT(v, shapes, starts, at, w)",
        sizes=[{"N": 2, "Q": 3}, {"N": 1, "Q": 5}][: 1 if backend == "interpreted" else 2],
        v=kind["N", 26, 2, 4],
        shapes=np.int32([[4, 5], [3, 2]]),
        starts=np.int32([0, 20]),
        at=kind["N", "Q", 2, 2, 3, 2].between(-0.3, 1.3),
        w=kind["N", "Q", 2, 2, 3],
    )
    check(case, deformable_attention, backend)


def ordered(box):
    return np.concatenate([np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])])


def overlap(a, b, in_areas=0, in_overlap=0):
    a, b = ordered(a), ordered(b)
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + in_overlap).clip(0).prod()
    return shared / (sum((x[2:] - x[:2] + in_areas).prod() for x in (a, b)) - shared)


def tables(images, length, no_class):
    """From each image's (score, class, box), best first."""
    rows = [(x + [(0, no_class, np.zeros(4))] * length)[:length] for x in images]
    scores, classes, boxes = ([[x[n] for x in row] for row in rows] for n in range(3))
    counts = np.int32([[min(len(x), length)] for x in images])
    return counts, np.float32(boxes), np.float32(scores), np.array(classes)


def efficient_nms(options, boxes, scores, anchors=None):
    images = []
    for image, table in enumerate(scores):
        table = 1 / (1 + np.exp(-table)) if options.get("score_activation") else table
        kept = []
        for number, kind in sorted(np.ndindex(table.shape), key=lambda at: -table[at]):
            box = boxes[image, number] if boxes.ndim == 3 else boxes[image, number, kind]
            if anchors is not None:
                prior = anchors[image % len(anchors), number]
                scaled = np.r_[box[:2] * prior[2:] + prior[:2], np.exp(box[2:]) * prior[2:]]
                box = scaled if options.get("box_coding") else ordered(box) + ordered(prior)
            if options.get("box_coding"):
                box = np.r_[box[:2] - box[2:] / 2, box[:2] + box[2:] / 2]
            rivals = (x for _, k, x in kept if k == kind or options.get("class_agnostic"))
            if (
                table[number, kind] >= options["score_threshold"]
                and kind != options.get("background_class")
                and all(overlap(box, x) < options["iou_threshold"] for x in rivals)
            ):
                kept.append((table[number, kind], kind, box))
        images.append(kept)
    *floats, classes = tables(images, options["max_output_boxes"], 0)
    return *floats, classes.astype(np.int32)


def batched_nms(options, boxes, scores):
    pixel = 1 - options["isNormalized"]
    margins, images = (pixel, pixel * options.get("caffeSemantics", 1)), []
    for image, table in enumerate(scores):
        found = []
        for kind in {*range(table.shape[1])} - {options["backgroundLabelId"]}:
            kept = []
            for number in np.argsort(-table[:, kind])[: options["topK"]]:
                box = boxes[image, number, 0 if options["shareLocation"] else kind]
                is_clear = all(
                    overlap(box, x[2], *margins) <= options["iouThreshold"] for x in kept
                )
                if is_clear and table[number, kind] > options["scoreThreshold"]:
                    kept.append((table[number, kind], kind, box))
            found += kept
        images.append(sorted(found, key=lambda x: -x[0]))
    counts, kept, scores, classes = tables(images, options["keepTopK"], -1)
    kept = kept.clip(0, 1) if options.get("clipBoxes", 1) else kept
    return counts, kept, scores, classes.astype(np.float32)


def detector(name, options, **tensors):
    attributes = ", ".join(itertools.starmap("{}={}".format, options.items()))
    text = f"y0, y1, y2, y3 = TRT.{name}<{attributes}>({', '.join(tensors)})"
    sizes = [{"N": 2, "S": 20}, {"N": 1, "S": 45}, {"N": 3, "S": 1}]
    reference = efficient_nms if name == "EfficientNMS_TRT" else batched_nms
    return Case(text, sizes=sizes, **tensors), functools.partial(reference, options)


def efficient(boxes=f32["N", "S", 4], anchors=None, **options):
    options = {"score_threshold": 0.3, "iou_threshold": 0.2, "max_output_boxes": 25} | options
    more = {"anchors": anchors} if anchors else {}
    return detector("EfficientNMS_TRT", options, boxes=boxes, scores=f32["N", "S", 3], **more)


def batched(name="BatchedNMSDynamic_TRT", **options):
    usual = {"shareLocation": 1, "backgroundLabelId": -1, "numClasses": 3, "topK": 14}
    usual |= {"keepTopK": 12, "scoreThreshold": 0.1, "iouThreshold": 0.15, "isNormalized": 1}
    boxes = f32["N", "S", 1 if (usual | options)["shareLocation"] else 3, 4].between(-3, 4)
    return detector(name, usual | options, boxes=boxes, scores=f32["N", "S", 3])


DETECTORS = {
    "efficient": efficient(),
    "boxes for each class": efficient(f32["N", "S", 3, 4], background_class=1, max_output_boxes=4),
    "logits, for all classes at once": efficient(score_activation=1, class_agnostic=1),
    "centres with anchors": efficient(anchors=f32[1, "S", 4].between(0.5, 2), box_coding=1),
    "corners with anchors": efficient(anchors=f32["N", "S", 4]),
    "nothing passes": efficient(score_threshold=9.0),
    "batched": batched(),
    "pixels": batched(isNormalized=0, shareLocation=0, clipBoxes=0, backgroundLabelId=0),
    "pixels, not as in Caffe": batched(isNormalized=0, caffeSemantics=0, clipBoxes=0),
}


@pytest.mark.parametrize(("case", "reference"), DETECTORS.values(), ids=DETECTORS)
def test_suppression(case, reference, device):
    check(case, reference, device)


def test_suppression_under_the_interpreter():
    case, reference = DETECTORS["boxes for each class"]
    assert_matches(build(case.model(), "interpreted").run(case.feeds()), case, 0, reference)


def test_the_static_plugin_counts_in_a_vector_and_needs_no_code(device, tmp_path):
    case, as_column = batched("BatchedNMS_TRT")

    def reference(**feeds):
        counts, *others = as_column(**feeds)
        return counts[:, 0], *others

    build(case.model(), device).save(tmp_path / "model.engine")
    check_in_fresh_process(tmp_path, device, case, reference)


def test_values_at_the_thresholds_and_shapes_that_do_not_fit(device):
    engine = build(efficient(score_threshold=0.25, iou_threshold=0.5)[0].model(), device)
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]])
    scores = np.float32([[[0.9, 0, np.nan], [0.8, 0, 0], [0.25, 0, 0]]])
    counts, _, kept, _ = engine.run({"boxes": boxes, "scores": scores}).values()
    assert (counts.item(), kept[0, :3].tolist()) == (2, pytest.approx([0.9, 0.25, 0]))
    assert engine.run({"boxes": boxes[:0], "scores": scores[:0]})["y1"].shape == (0, 25, 4)
    with pytest.raises(tempra.Error, match=r"EfficientNMS_TRT 'node0': .*there are none"):
        engine.run({"boxes": boxes[:, :0], "scores": scores[:, :0]})
    with pytest.raises(tempra.Error, match=r"node0': .*do not fit numClasses"):
        build(batched(numClasses=4)[0].model(), device)


def test_a_registered_plugin_comes_before_a_standard_one():
    plugins.fused("GroupNormalizationPlugin")(lambda x: -x)
    check(Case("GroupNormalizationPlugin(x)", x=f32["S"]), lambda x: -x)
