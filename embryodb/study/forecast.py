"""What the steps of a dry run would have changed by now."""

from dataclasses import dataclass, field

from embryodb.study.steps import Step


@dataclass
class Forecast:
    rebuilt: set[str] = field(default_factory=set)  # specimens
    relabelled: set[str] = field(default_factory=set)  # those whose age or temperature alone would be new
    restated: set[str] = field(default_factory=set)  # or whose states alone

    def add(self, step: Step) -> None:
        specimen = step.output.specimen or ""
        if step.stage == "annotate":
            if step.options.keys() & {"temperature", "stage", "start_time"}:
                self.relabelled.add(specimen)
        elif step.stage == "express" or "states" in step.options:
            self.restated.add(specimen)
        elif step.stage != "map-scrna":
            self.rebuilt.add(specimen)

    def changes_for(self, stage: str) -> set[str]:
        """The specimens in which something that this stage reads would be new."""
        if stage == "curate":
            return set()
        if stage in ("segment", "track"):
            return self.rebuilt
        return (
            self.rebuilt | self.relabelled | (self.restated if stage in ("express", "map-scrna") else set())
        )
