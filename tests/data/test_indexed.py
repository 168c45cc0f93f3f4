import shutil

import numpy as np
from datasets import Dataset

from zlaunch.data.text.cache import TokenIndex, write_index


def test_rows_are_found_across_batches_and_files_even_once_those_are_deleted(tmp_path):
    def row(_, number):
        return {
            "tokens": [number] * (1 + number % 5),
            "size": 1 + number % 5,
            "follows": False,
            "targets": number % 3,
        }

    table = Dataset.from_dict({"number": range(53)}).map(
        row, with_indices=True, writer_batch_size=7, num_proc=2, cache_file_name=str(tmp_path / "rows.arrow")
    )
    write_index(tmp_path)
    indexed, usable = TokenIndex(tmp_path), [number for number in range(53) if number % 3]
    shutil.rmtree(tmp_path)

    examples, order = indexed.examples(indexed.usable()), np.random.RandomState(0).permutation(len(usable)).tolist()
    assert examples.load(order, 1) == table[[usable[at] for at in order]]
    assert examples.sizes.tolist() == table[usable]["size"]
