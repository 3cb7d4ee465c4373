"""Fit and predict on a Dask cluster: `python cluster_job.py DATA MODEL OUT.parquet [tcp://HOST:PORT]`.

Without an address it starts two workers on this machine. DATA and MODEL may be s3:// URLs.
"""

import sys

from distributed import Client

import streamhash as sh

if __name__ == "__main__":
    source, store, output, *address = sys.argv[1:]
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with Client(*address) if address else Client(n_workers=2, **loopback):
        data = sh.read(source)
        model = sh.RidgeHashLDL().fit(data.features, data.labels, ids=data.ids, store=store, overwrite=True)
        sh.write(output, model.predict(data.features), ids=data.ids, names=model.label_names_, overwrite=True)
    print(f"Indexed {len(model.index_)} rows in {store}, and wrote their predictions to {output}.")
