// The plans of the IoU ops and of non-maximum suppression (NMS). In the kernels, `box_option` is
// the offset of axis-aligned boxes, or whether angles are clockwise.
#include "common/boxes/candidates.h"

namespace cvops::boxes {
namespace {

CVOPS_CHOICES(OverlapMode, iou, iof);

void compute_overlaps(const Plan& plan, const Tensor& bboxes1, const Tensor& bboxes2, int columns,
                      OverlapMode mode, bool aligned, int64_t box_option) {
  const int64_t count = bboxes1.sizes[0];
  plan.require_shape("bboxes1", bboxes1, {count, columns});
  plan.require_shape("bboxes2", bboxes2, {aligned ? count : kAnySize, columns});
  const Tensor overlaps =
      plan.output(0, bboxes1.dtype, aligned ? Sizes{count} : Sizes{count, bboxes2.sizes[0]});
  if (overlaps.numel() == 0) return;
  const Dtype dtype = common_dtype({bboxes1, bboxes2});
  plan.launch("box_overlaps", {plan.dense(bboxes1, dtype), plan.dense(bboxes2, dtype), overlaps},
              {{"box_option", box_option}, {"of_union", mode == OverlapMode::iou}});
}

CVOPS_OP(bbox_overlaps, (overlaps), const Plan& plan, Arg<kFloat, 2> bboxes1,
         Arg<kFloat, 2> bboxes2, OverlapMode mode, bool aligned, int64_t offset) {
  plan.require_range("offset", offset, 0, 1);
  compute_overlaps(plan, bboxes1, bboxes2, 4, mode, aligned, offset);
}

CVOPS_OP(box_iou_rotated, (overlaps), const Plan& plan, Arg<kFloat, 2> bboxes1,
         Arg<kFloat, 2> bboxes2, OverlapMode mode, bool aligned, bool clockwise) {
  compute_overlaps(plan, bboxes1, bboxes2, 5, mode, aligned, clockwise);
}

CVOPS_OP(box_iou_quadri, (overlaps), const Plan& plan, Arg<kFloat, 2> bboxes1,
         Arg<kFloat, 2> bboxes2, OverlapMode mode, bool aligned) {
  compute_overlaps(plan, bboxes1, bboxes2, 8, mode, aligned, 0);
}

void suppress(const Plan& plan, const Tensor& boxes, int columns, const Tensor& scores,
              const Tensor& classes, double iou_threshold, int64_t max_num, int64_t box_option,
              double score_threshold) {
  const int64_t most_kept =
      check_candidates(plan, boxes, columns, scores, classes, iou_threshold, max_num);
  const int64_t size = boxes.sizes[0];
  const Tensor lists = plan.scratch(Dtype::int64, {size + most_kept});
  const Tensor order = lists.narrow(0, 0, size);
  const int64_t candidates =
      plan.launch("sort_scores", {plan.dense(scores, working_dtype(scores.dtype)), order},
                  {{"threshold", score_threshold}})[0];
  if (candidates == 0) return void(plan.output(0, Dtype::int64, {0}));
  const Tensor kept = lists.narrow(0, size, std::min(most_kept, candidates));
  const int64_t count = plan.launch(
      "nms",
      {plan.dense(boxes, working_dtype(boxes.dtype)), order.narrow(0, 0, candidates),
       plan.dense(classes, Dtype::int64), kept},
      {{"threshold", iou_threshold}, {"box_option", box_option}, {"inclusive", false}})[0];
  output_first(plan, 0, Dtype::int64, kept, count);
}

CVOPS_OP(nms, (kept), const Plan& plan, Arg<kFloat, 2> boxes, Arg<kFloat, 1> scores,
         OptionalArg<kInteger, 1> classes, double iou_threshold, int64_t max_num, int64_t offset,
         double score_threshold) {
  plan.require_range("offset", offset, 0, 1);
  require_number(plan, "score_threshold", score_threshold);
  suppress(plan, boxes, 4, scores, classes, iou_threshold, max_num, offset, score_threshold);
}

CVOPS_OP(nms_rotated, (kept), const Plan& plan, Arg<kFloat, 2> boxes, Arg<kFloat, 1> scores,
         OptionalArg<kInteger, 1> classes, double iou_threshold, int64_t max_num, bool clockwise) {
  suppress(plan, boxes, 5, scores, classes, iou_threshold, max_num, clockwise, 0);
}

CVOPS_OP(nms_quadri, (kept), const Plan& plan, Arg<kFloat, 2> boxes, Arg<kFloat, 1> scores,
         OptionalArg<kInteger, 1> classes, double iou_threshold, int64_t max_num) {
  suppress(plan, boxes, 8, scores, classes, iou_threshold, max_num, 0, 0);
}

}  // namespace
}  // namespace cvops::boxes
