from xml.etree import ElementTree

import pytest

from jaxdraft.report.charts import Chart, Line, Point

SVG = "{http://www.w3.org/2000/svg}"


def drawn(points, **options):
    root = ElementTree.fromstring(Chart("<b> & title", "x", [Line("<i>", points)], **options).svg())
    circles = [(float(each.get("cx")), float(each.get("cy"))) for each in root.iter(f"{SVG}circle")]
    return circles, [each.text for each in root.iter(f"{SVG}text")]


@pytest.mark.parametrize("log_x", [False, True])
@pytest.mark.parametrize(
    "points",
    [
        [Point(1, 0)],
        [Point(20, 2.0)],
        [Point(1, 2.2801, (2.1, 2.4)), Point(6e9, 2.2802)],
        [Point(3, -1e-7), Point(4, 3e38)],
        [Point(3, 0.1 + 0.2), Point(4, 0.3)],
    ],
)
def test_every_point_lies_inside_the_axes(points, log_x):
    circles, texts = drawn(points, log_x=log_x)
    assert len(circles) == len(points) and all(50 <= x <= 335 and 30 <= y <= 180 for x, y in circles)
    assert texts[0] == "<b> & title" and texts[-1] == "● <i>" and len(texts) <= 20


def test_equal_ratios_are_equal_distances_on_a_logarithmic_axis():
    circles, texts = drawn([Point(1e3, 1), Point(1e4, 2), Point(1e5, 3)], log_x=True)
    assert circles == [(50, 180), (192.5, 105), (335, 30)] and {"1k", "20k", "100k"} < set(texts)


def test_numbers_of_requests_are_their_own_ticks():
    texts = drawn([Point(2**power, 1.5) for power in range(8)], log_x=True)[1]
    assert {"4", "64", "128"} < set(texts) and "200" not in texts


def test_bars_at_one_place_stand_side_by_side_and_others_stay():
    lines = [Line("", [Point(5, 2, (1, 3)), Point(x, 2, (1, 3))]) for x in (8, 10)]
    root = ElementTree.fromstring(Chart("", "", lines).svg())
    bars = [path.get("d") for path in root.iter(f"{SVG}path") if "V" in path.get("d")]
    assert [float(bar[1:].split()[0]) for bar in bars] == [190.5, 278, 194.5, 335]
    assert [float(each.get("cx")) for each in root.iter(f"{SVG}circle")] == [190.5, 278, 194.5, 335]
