"""What the manual points to is there."""

import re
from functools import cache

from tests.docs.manual import ROOT, anchors, pieces

CODE = ("span", "sh", "console")


def test_links_and_their_anchors():
    broken, anchors_of = [], cache(anchors)
    for link in pieces("link"):
        if not re.match(r"\w+:", link.text):
            name, _, anchor = link.text.partition("#")
            target = (link.path.parent / name).resolve() if name else link.path
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
                broken.append(f"{link} {link.text}")
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = {link.text.partition("#")[0] for link in pieces("link", path=ROOT / "README.md")}
    assert not {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - linked


def test_files_of_the_project():
    """Source files may be named from their package on."""
    packages = "|".join(path.name for path in (ROOT / "src/clawtrio").iterdir() if path.is_dir())
    named = rf"(?<![\w./-])((?:src|tests|bench|examples|csrc|docs)/[\w./*-]*|(?:{packages})/[\w/]+\.(?:py|sql|js))"
    missing = [
        f"{piece} {name}"
        for piece in pieces(*CODE, "text")
        for name in re.findall(named, piece.text)
        if not any(any(base.glob(name.rstrip("/."))) for base in (ROOT, ROOT / "src/clawtrio"))
    ]
    assert not missing


def test_targets_of_make():
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    used = [(piece, name) for piece in pieces(*CODE) for name in re.findall(r"(?m)^make ([a-z-]+)", piece.text)]
    assert used
    assert not [f"{piece} {name}" for piece, name in used if name not in targets]
