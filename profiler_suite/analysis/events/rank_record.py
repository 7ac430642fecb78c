"""The former home of these names."""

from profiler_suite.analysis.ranks import RankRecord, rank_record

__all__ = ["RankRecord", "rank_record"]
