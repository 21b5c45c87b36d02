"""A clock for the watchdog that the test controls, so that no verdict depends on how loaded the machine is."""

import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Clock:
    """It stands still until `parties` have arrived. Its state is in files, so it reads the same in all processes."""

    folder: Path
    parties: int

    def __call__(self):
        arrivals = self._read("arrivals")
        running = time.monotonic() - arrivals[self.parties - 1] if len(arrivals) >= self.parties else 0
        return running + sum(self._read("skips"))

    def arrive(self):
        self._add("arrivals", time.monotonic())

    def arriving_at(self, place, items):
        for item in items:
            if item == place:
                self.arrive()
                # A fault that follows may freeze a whole process, and with it a party that is yet to arrive.
                while len(self._read("arrivals")) < self.parties:
                    time.sleep(0.01)
            yield item

    def skip(self, seconds):
        self._add("skips", seconds)

    def _add(self, name, number):
        with open(self.folder / f"clock-{name}", "a") as file:
            file.write(f"{number}\n")

    def _read(self, name):
        path = self.folder / f"clock-{name}"
        return list(map(float, path.read_text().split("\n")[:-1])) if path.exists() else []
