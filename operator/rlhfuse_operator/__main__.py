import argparse
import logging
import os
from pathlib import Path

import kopf
import kubernetes
from yarl import URL

from rlhfuse_operator.api import Api
from rlhfuse_operator.handlers import kopf_settings, register
from rlhfuse_operator.settings import Settings

parser = argparse.ArgumentParser(description="The rlhfuse operator. The chart starts it.")
parser.add_argument("settings", type=Path, help="a JSON file, which the chart makes from its values")
parser.add_argument("--host", required=True, help="the address at which to serve /healthz")
parser.add_argument("--port", type=int, required=True)
arguments = parser.parse_args()
settings = Settings.model_validate_json(arguments.settings.read_bytes())

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
for talkative in ("kopf.objects", "aiohttp.access"):  # a line for every event and every probe
    logging.getLogger(talkative).setLevel(logging.WARNING)
if "KUBECONFIG" in os.environ:
    kubernetes.config.load_kube_config()
else:
    kubernetes.config.load_incluster_config()
register(Api(kubernetes.client.ApiClient()), settings)
kopf.run(
    settings=kopf_settings(),
    standalone=True,
    clusterwide=not settings.watch_namespace,
    namespaces=[settings.watch_namespace] if settings.watch_namespace else [],
    liveness_endpoint=str(URL.build(scheme="http", host=arguments.host, port=arguments.port, path="/healthz")),
)
