"""Options of diagnose, sweep and coverage."""

from lightning_clip.config.section import Section


class DiagnoseConfig(Section):
    pass


class SweepConfig(Section):
    pass


class CoverageConfig(Section):
    pass
