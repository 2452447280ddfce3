"""Arrow tables as pandas frames."""

from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    import pandas as pd


def to_frame(table: pa.Table) -> "pd.DataFrame":
    import pandas as pd  # here, so that a command that needs no frame starts without it

    # Nullable integers: as floats, epoch nanoseconds would lose their last digits.
    exact = {pa.int64(): pd.Int64Dtype(), pa.int32(): pd.Int32Dtype()}
    frame: pd.DataFrame = table.to_pandas(types_mapper=exact.get, maps_as_pydicts="lossy")
    return frame
