"""The float32 rewrites of `pack`, in their order."""

from __future__ import annotations

from collections import Counter

import onnx

from onnxseq.analysis.cases import Cases, as_given
from onnxseq.api.pack_report import PackReport
from onnxseq.api.paths import Job, Paths
from onnxseq.checking.freed import check_freed
from onnxseq.checking.packed import PackedComparison
from onnxseq.checking.progress import Progress
from onnxseq.checking.report import require
from onnxseq.errors import CannotCheck, CheckFailed, Error, Left
from onnxseq.fusing.fuser import fuse_model
from onnxseq.packing.batch.freer import free_batch
from onnxseq.packing.packer import INSIDE_A_SUBGRAPH, Packed, Zeroed, pack_model
from onnxseq.packing.plain import made_plain
from onnxseq.runtime.feeds import Feeds


def with_free_batch(
    source: onnx.ModelProto,
    cases: Cases,
    sample: Feeds | None,
    report: PackReport,
    progress: Progress,
) -> tuple[onnx.ModelProto, Cases]:
    """The model that the other rewrites start from and are held to, and its cases."""
    if not cases.fixed_batch:
        return source, cases
    progress.stage("freeing the batch")
    try:
        freed = free_batch(source, cases, sample)
        check_freed(source, freed, own := Cases(freed.model), sample)
    except CheckFailed:
        report.batch_fixed_by = "a batch does not give what its rows give alone"
    except (Left, Error) as why:
        report.batch_fixed_by = str(why)
    else:
        report.batch_freed = True
        return freed.model, own
    return source, cases


def packed_and_fused(
    source: onnx.ModelProto,
    cases: Cases,
    sample: Feeds | None,
    report: PackReport,
    progress: Progress,
) -> Packed:
    """Its model is the source itself if there was nothing to do."""
    total, fused = Packed(source), Counter[str]()

    def rewrite(job: Job) -> onnx.ModelProto:
        progress.stage("packing")
        plain = made_plain(job.model, job.cases, job.sample)
        packed = pack_model(plain.model, job.cases, job.sample)
        progress.stage("fusing")
        result = fuse_model(packed.model, job.cases, job.sample)
        if job.is_path and result.obstacle and not packed.changed:
            raise CannotCheck(result.obstacle)
        total.left += [e for e in packed.left if not (job.is_head and e[1] == INSIDE_A_SUBGRAPH)]
        total.left += [("the products", f"not fused: {result.obstacle}")] * bool(result.obstacle)
        if not packed.changed and not result.counts:
            return job.model
        packed.model = result.model
        if job.is_path:
            batches = job.cases.for_rewrites(as_given(job.sample, generated=True), packed.limits)
            require(PackedComparison(job.model, packed).run(batches, progress), "a packed branch")
        _add(total, packed)
        fused.update(result.counts)
        report.pruned += result.pruned
        report.widened |= plain.widened
        return packed.model

    paths = Paths(rewrite)
    total.model = paths.rewritten(Job(source, cases, sample))
    if paths.split:  # Each path marks its padding in its own way, and was checked by that.
        total.zeroed = dict.fromkeys(total.zeroed, Zeroed((), (), ""))
    total.left = list(dict.fromkeys([*total.left, *paths.left]))
    report.packed, report.native = dict(total.packed.most_common()), dict(total.native)
    report.fused, report.left, report.branched = dict(fused.most_common()), total.left, paths.split
    return total


def _add(total: Packed, part: Packed) -> None:
    total.packed += part.packed
    total.native += part.native
    total.zeroed |= part.zeroed
    total.markers |= part.markers
    total.with_steps |= part.with_steps
    total.limits |= part.limits
