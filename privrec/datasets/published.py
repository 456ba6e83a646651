"""The published sets that have a name: their addresses, their terms and their local copies."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

NAMES = "ml-100k, ml-1m, ml-latest-small, amazon-2014-CATEGORY (also 2018 and 2023), yelp"

_MOVIELENS_MD5 = {
    "ml-100k": "0e33842e24a9c977be4e0107933c0723",
    "ml-1m": "c4d9eecfca2ab87c1945afe126590906",
    "ml-latest-small": None,  # its publisher updates it
}
_MOVIELENS_TERMS = (
    "MovieLens, from GroupLens at the University of Minnesota. For research, with acknowledgement; "
    "commercial use needs permission, and so does redistributing 100K or 1M. Cite Harper and "
    'Konstan, "The MovieLens Datasets: History and Context", ACM TiiS 5(4), 2015.'
)
#: For each edition: its address, the paths of reviews and metadata, and the paper to cite.
_AMAZON = {
    "2014": (
        "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/",
        ("reviews_{}_5.json.gz", "meta_{}.json.gz"),
        'He and McAuley, "Ups and Downs", WWW 2016, and McAuley et al., SIGIR 2015',
    ),
    "2018": (
        "https://mcauleylab.ucsd.edu/public_datasets/data/amazon_v2/",
        ("categoryFilesSmall/{}_5.json.gz", "metaFiles2/meta_{}.json.gz"),
        "Ni, Li and McAuley, EMNLP 2019",
    ),
    "2023": (
        "https://mcauleylab.ucsd.edu/public_datasets/data/amazon_2023/raw/",
        ("review_categories/{}.jsonl.gz", "meta_categories/meta_{}.jsonl.gz"),
        "Hou et al., arXiv:2403.03952",
    ),
}
_YELP_TERMS = (
    "The Yelp Open Dataset, from Yelp Inc. For academic or non-commercial use under the Yelp "
    "Dataset Terms of Use. Do not redistribute it."
)


@dataclass(frozen=True)
class PublishedFile:
    path: str  # below the set's address
    md5: str | None = None
    unpacked: tuple[str, ...] = ()  # other names under which a local copy may lie

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass(frozen=True)
class PublishedSet:
    name: str
    folder: str  # below the cache
    address: str
    files: tuple[PublishedFile, ...]  # the ratings come first
    terms: str
    by_hand: bool = False  # the address is a page with terms to accept


def published_set(name: str) -> PublishedSet | None:
    """The set of this name, if there is one."""
    if name in _MOVIELENS_MD5:
        file = PublishedFile(f"{name}.zip", _MOVIELENS_MD5[name], (name,))
        address = "https://files.grouplens.org/datasets/movielens/"
        return PublishedSet(name, "movielens", address, (file,), _MOVIELENS_TERMS)
    if match := re.fullmatch(rf"amazon-({'|'.join(_AMAZON)})-(\w{{1,80}})", name, re.ASCII):
        address, patterns, paper = _AMAZON[match[1]]
        files = tuple(PublishedFile(pattern.format(match[2])) for pattern in patterns)
        terms = (
            "Amazon reviews, from the McAuley Lab at UC San Diego. Published for research; no "
            f"licence to redistribute them is known. Cite {paper}."
        )
        return PublishedSet(name, f"amazon/{match[1]}", address, files, terms)
    if name == "yelp":
        unpacked = ("yelp_dataset.tar", "yelp_academic_dataset_review.json")
        file = PublishedFile("Yelp-JSON.zip", unpacked=unpacked)
        address = "https://business.yelp.com/data/resources/open-dataset/"
        return PublishedSet(name, "yelp", address, (file,), _YELP_TERMS, by_hand=True)
    return None


def cache_folder() -> Path:
    """Where downloads go."""
    if folder := os.environ.get("PRIVREC_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "privrec"


def find_local(
    published: PublishedSet, file: PublishedFile, data_dir: Path | None = None
) -> Path | None:
    """A copy under `data_dir` or `PRIVREC_DATA_DIR`, or else in the cache."""
    folders = [cache_folder() / published.folder]
    if own := data_dir or os.environ.get("PRIVREC_DATA_DIR"):
        folders[:0] = Path(own).expanduser() / published.folder, Path(own).expanduser()
    paths = (folder / name for folder in folders for name in (file.name, *file.unpacked))
    return next(filter(os.path.exists, paths), None)
