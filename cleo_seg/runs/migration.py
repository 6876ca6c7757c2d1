"""All that is known of earlier formats. Their files are put in today's terms as they are opened."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from cleo_seg import cleave, cleo, files
from cleo_seg.cleave_method import subtraction
from cleo_seg.data import InputError, Plan
from cleo_seg.reading.scan import Checked
from cleo_seg.runs import identity

CELLS_PER_CLASS = 400


def load(path: Path) -> dict[str, Any]:
    """A .pt file's content. Keys that an earlier format merely lacks read as their defaults."""
    content = files.load(path)
    if content["format"] < 3:
        content["origin"] = {"fingerprint": content.get("origin")}
    content |= {key: completed(content[key]) for key in ("origin", "settings") if key in content}
    if content["format"] < 3 and "classes" in content:
        plan = Plan("", content["tasks"], content["paths"])
        known = len(content["network"]["classifier.bias"])
        content["shaped_by"] = {task: "" for task in range(plan.last + 1) if len(plan.channels(task)) <= known}
        if content["format"] == 1:
            with suppress(InputError):  # what a task took was kept with its scores alone
                scores = files.read_record(path.with_suffix(".json"))
                content["facts"] = {key: scores[key] for key in ("images", "steps", "seconds") if key in scores}
        if "totals" in content.get("cleave", {}):
            content["cleave"] = cleave_state(content["cleave"], plan, max(content["shaped_by"]))
    return content


def completed(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings that do not say are from when there was one protocol, and all training mirrored."""
    settings = {"protocol": "overlapped"} | settings if "score" in settings else settings
    return {"mirror": True} | settings if "epochs" in settings else settings


def cleave_state(state: dict[str, Any], plan: Plan, trained_to: int) -> dict[str, Any]:
    """Format 1 kept no cells. The survey's are drawn from its means and covariance."""
    classes, totals = plan.channels(plan.last), state["totals"]
    noise = torch.randn(CELLS_PER_CLASS, totals.shape[1] - 1, generator=torch.Generator().manual_seed(0))
    noise, zeros = noise @ state["factor"].T, torch.zeros(CELLS_PER_CLASS, dtype=torch.int64)
    survey = cleave.joined(
        cleave.Cells(
            x=(127 * (sums / count + noise)).round().clamp(-127, 127).to(torch.int8),
            label=zeros + classes.index(plan.class_of(name, trained_to)),
            paint=zeros,
            pixels=zeros + float(count / totals[:, 0].sum()) * len(classes),
            photo=torch.arange(CELLS_PER_CLASS) + CELLS_PER_CLASS * classes.index(name),
            apart=zeros == 0,
            company=zeros + 0.5,  # unknown: about that of photos of a few things each
            extent=torch.zeros(CELLS_PER_CLASS, 2),
        )
        for name, count, sums in zip(classes, totals[:, 0], totals[:, 1:], strict=True)
        if count > 0.5
    )
    memory = {
        "layers": [f"taps.{index}" for index in range(5)],
        "classes": classes,
        "cuts": [cut | {"members": cut["members"].tolist()} for cut in state["cuts"]],
        "survey": survey.thinned(cleave.SURVEY_CELLS)._asdict(),
        "lessons": [],
    }
    sums = {"photos": state["photos"], "totals": totals, "factor": subtraction.packed(state["factor"])}
    return {"memory": memory, "sums": sums if state["labelled"] else {}}


def sums_for(sums: dict[str, Any], photos: list[str], classes: int) -> dict[str, Any]:
    """Cleave's sums over task 0's `classes`. This is left until a split needs them, as it takes time and the photos."""
    if "factor" in sums:  # of a covariance in which all pixels counted alike
        sums = sums | {"weights": torch.ones(classes)}
        factor = subtraction.unpacked(sums.pop("factor"))
        sums["covariance"] = subtraction.packed(factor @ factor.T)
    # Format 1's fingerprint of the photos also held the arithmetic.
    for cuda in (False, True):
        for dtype in ("torch.float32", "torch.bfloat16"):
            if sums.get("photos") == files.digest([photos, cuda, dtype]):
                return sums | {"photos": files.digest(photos), "dtype": dtype}
    return sums


def upgrade_folder(folder: Path, splits: list[list[Checked]]) -> None:
    """Earlier formats spread a run's identity over the run.json of its folder and of those above."""
    top = files.read_record(folder / "run.json")
    if top.get("format", cleo.FORMAT) >= cleo.FORMAT:
        return
    if "data" in top:  # format 1 has one fingerprint for both splits, and its scores do not name theirs
        same = top.pop("data") == files.digest([[sample.digests for sample in split] for split in splits])
        if not same and any(folder.glob("**/*.pt")):
            raise InputError(f"{folder} holds a run with other data: choose another --out, or move that folder away")
        for path in folder.glob("*/task*.json"):
            files.write_json(path, {"validation": identity.of_samples(splits[1])} | files.read_json(path))
        files.write_json(folder / "run.json", top := top | {"training": identity.of_samples(splits[0])})
    for path in (*folder.glob("*/run.json"), *folder.glob("*/*/run.json")):
        above = files.read_record(path.parents[1] / "run.json")
        files.write_json(path, above | files.read_record(path) | {"format": cleo.FORMAT})
    for path in folder.glob("rcil/progress0.pt"):  # format 1's place for it
        path.replace(folder / "shared-rcil.pt")
    for path in folder.glob("**/shared*.pt"):
        files.save(path, files.load(path) | {"origin": files.read_record(path.with_name("run.json"))})
    files.write_json(folder / "run.json", top | {"format": cleo.FORMAT})
