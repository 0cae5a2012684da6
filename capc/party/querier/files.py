"""A querier's own files, read under the consortium's schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capc.data.options import Options
from capc.data.site import SiteMap, SiteTable, read_site
from capc.errors import InputError
from capc.learn.gradients.shared_model import SharedModel
from capc.learn.saved import header_of
from capc.mechanisms import Answer
from capc.party.config import Config, locate
from capc.party.published import check_shared
from capc.party.querier.labels_file import Released, load_labels, sidecar_of


@dataclass(frozen=True, eq=False, repr=False)
class ReleasedLabels:
    """All that some labels files hold."""

    x: np.ndarray
    answers: list[Answer]
    pool: np.ndarray
    """The queries that were real cases. The model alone gets these too, or the comparison would flatter."""


class QuerierFiles:
    def __init__(self, config_file: Path, options: Options | None = None) -> None:
        self._options = options
        self.config_file, self.config = config_file, Config.load(config_file)
        self.consortium = self.config.load_consortium()
        if self.consortium.agreed_schema is None:
            raise InputError(
                "the consortium file has no schema, so tables cannot be read; "
                "create it with one from `capc schema`"
            )
        self.schema = self.consortium.agreed_schema
        self.fingerprint = self.consortium.schema_fingerprint.hex()
        self.config.load_mechanisms()
        self.inputs = [locate(config_file), *self.config.own_files()]
        """Every file read so far. No output may replace one."""
        self.warnings: list[str] = []

    @property
    def knows_people(self) -> bool:
        return SiteMap.parse(self.config.data).person is not None

    def read(self, path: Path, *, labels: bool) -> SiteTable:
        table = read_site(
            path, self.schema, SiteMap.parse(self.config.data), labels=labels, options=self._options
        )
        if not len(table.records):
            raise InputError(f"{path} has no rows; export at least one")
        self.inputs.append(path)
        for finding in table.findings:
            located = finding.message.startswith(path.name)
            self.warnings.append(finding.message if located else f"{path.name}: {finding}")
        return table

    def released(self, paths: Sequence[Path]) -> ReleasedLabels:
        rounds, none = self._rounds(paths), np.empty((0, *self.schema.input_shape), np.float32)
        return ReleasedLabels(
            np.vstack([none, *(each.x for each in rounds)]),
            [each.answer for each in rounds],
            np.vstack([none, *(each.x for each in rounds if each.kind == "cases")]),
        )

    def shared(self, path: Path) -> SharedModel:
        """A file from `capc learn` or `capc fetch`."""
        if "shared" not in header_of(path):
            raise InputError(f"{path} is no shared model; give a file from `capc learn` or `capc fetch`")
        check_shared(content := path.read_bytes(), self.consortium, str(path))
        self.inputs.append(path)
        return SharedModel.from_bytes(content, str(path))

    def publishable(self, paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
        """The cases and their labels, -1 where there is none, of rounds that a public model may show."""
        rounds = self._rounds(paths)
        for path, each in zip(paths, rounds, strict=True):
            if each.kind == "probes":
                raise InputError(
                    f"{path} answers probes, which were made from this site's own labels and would give them "
                    "away. Leave it out, or ask about cases: `capc ask CASES --publish`"
                )
            if each.threat_model.noise == "guardian" and not each.answer.mechanism.publish:
                raise InputError(
                    f"{path} was not asked for publication, so the guardian knows its noise, and could read "
                    "the teachers' votes from a published model. Leave it out, or ask anew with "
                    "`capc ask --publish`, which is a new round with its own price"
                )
        labels = [np.where(each.answer.answered, each.answer.labels, -1) for each in rounds]
        return np.vstack([each.x for each in rounds]), np.concatenate(labels)

    def _rounds(self, paths: Sequence[Path]) -> list[Released]:
        rounds = [load_labels(path, self.schema, self.fingerprint) for path in paths]
        self.inputs += [*paths, *map(sidecar_of, paths)]
        seen: dict[bytes, Path] = {}
        for path, each in zip(paths, rounds, strict=True):
            # Counted twice, one draw of noise would pass for two that agree.
            if (key := each.x.tobytes() + each.answer.labels.tobytes()) in seen:
                raise InputError(f"{seen[key]} and {path} hold the same round; give it once")
            seen[key] = path
        return rounds


def ids_of(table: SiteTable) -> list[str] | None:
    return table.ids if table.has_ids else None
