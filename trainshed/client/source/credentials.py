"""Recognises the files that hold someone's credentials, which must stay on this machine."""

import re
from pathlib import Path

_FOLDERS = {".aws", ".ssh", ".gnupg", ".azure", ".kube", ".kaggle"}
_NAMES = {
    *(".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".pgpass", ".my.cnf"),
    *(".boto", ".s3cfg", ".databrickscfg", ".vault-token", "kaggle.json", "stored_tokens"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "application_default_credentials.json"),
}
_ENDINGS = ("/.docker/config.json", "huggingface/token", "_accesskeys.csv")
_ENDINGS_IN_CODE = (".env", ".p12", ".pfx", ".ppk", ".jks")
"""Among data, these may mean something else."""
_MAY_HOLD_A_KEY = ("", ".pem", ".key", ".p8", ".asc", ".json", ".txt", ".ini", ".cfg")
_LARGEST_KEY_FILE = 32 * 1024
_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+[\w+/-]{8}"
    rb"|(?im:^aws_secret_access_key *= *[\w+/]{40}\s*$)"
)


def is_named_as_credentials(name: str) -> bool:
    """`name` is a path with slashes."""
    *folders, last = name.lower().split("/")
    is_in_folder = not _FOLDERS.isdisjoint(folders)
    return is_in_folder or last in _NAMES or f"/{name.lower()}".endswith(_ENDINGS)


def holds_credentials(path: Path) -> bool:
    """For a source's files. A channel may have too many to open each."""
    if path.name.lower().endswith(_ENDINGS_IN_CODE):
        return True
    if path.suffix.lower() not in _MAY_HOLD_A_KEY or path.stat().st_size > _LARGEST_KEY_FILE:
        return False
    return _KEY.search(path.read_bytes()) is not None
