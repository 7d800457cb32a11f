"""Registers the plans of the ops that test points against 3-D boxes."""

from cvops.backends.common.core.native import planned, register

for _op in "points_in_boxes", "points_of_boxes", "points_of_box_cells":
    register(_op, planned(_op))
