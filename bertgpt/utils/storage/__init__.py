"""Files on a disk or in a Google Cloud Storage bucket, and writes that leave a result whole or absent.

A bucket is reached through two clients, both of which Orbax needs in any case:

- gcsfs (`buckets.py`) lists, reads, writes, copies and deletes objects. TensorStore cannot replace it: its listing has
  no checksums and cannot stop at one folder level, it cannot stream an object, and it aborts in a forked process.
- TensorStore (`kvstore.py`) does a corpus's concurrent range reads and a lease's compare-and-swap, by the same calls on
  a disk and in a bucket. gcsfs can do both in a bucket only, so each would need a second version. The lease would also
  go untested, since the emulator ignores the condition on a write.

`epath.Path` is the path type that Orbax takes. It passes its calls to gcsfs, or to TensorFlow where that is installed.
"""

from bertgpt.utils.storage.buckets import blaming_outages, is_outage, reaching
from bertgpt.utils.storage.hashes import digest, fingerprint
from bertgpt.utils.storage.kvstore import key_value_spec, key_values
from bertgpt.utils.storage.links import plain, scratch
from bertgpt.utils.storage.paths import PARTIAL, default_cache, is_remote, to_path
from bertgpt.utils.storage.reading import File, copy, describe, exists, files, is_vacant, names, objects, on_disk, read
from bertgpt.utils.storage.writing import copy_objects, drafting, make_directory, remove_tree, vacant, write_whole

__all__ = [
    "PARTIAL",
    "File",
    "blaming_outages",
    "copy",
    "copy_objects",
    "default_cache",
    "describe",
    "digest",
    "drafting",
    "exists",
    "files",
    "fingerprint",
    "is_outage",
    "is_remote",
    "is_vacant",
    "key_value_spec",
    "key_values",
    "make_directory",
    "names",
    "objects",
    "on_disk",
    "plain",
    "reaching",
    "read",
    "remove_tree",
    "scratch",
    "to_path",
    "vacant",
    "write_whole",
]
