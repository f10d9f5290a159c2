"""SeaweedFS and Trino on loopback. LANESCOPE_TEST_CLUSTER names a conda environment that holds both."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow.fs
import pytest

from tests.servers import eventually, free_port, missing, running
from tests.traces import fetch

KEY = "test-key"
SECRET = "test-secret"


@pytest.fixture(scope="session")
def programs():
    return Path(
        os.environ.get("LANESCOPE_TEST_CLUSTER") or missing("SeaweedFS and Trino at LANESCOPE_TEST_CLUSTER")
    )


class Storage:
    def __init__(self, programs, folder):
        identity = {
            "name": "t",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = ("s3", "master", "volume", "filer")
        ports = {f"{name}.port{kind}": free_port() for name in names for kind in ("", ".grpc")}
        self.port = ports["s3.port"]
        self._stack = ExitStack()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [
            programs / "bin/weed",
            "server",
            "-s3",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-s3.port.iceberg=0",
        ]
        self._command += [
            f"-dir={folder}",
            f"-s3.config={folder}/s3.json",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=100",
        ]
        self._command += [f"-{name}={port}" for name, port in ports.items()]

    def start(self):
        self._process = self._stack.enter_context(
            running(self._command, self.port, stderr=subprocess.DEVNULL)
        )
        options = {
            "access_key": KEY,
            "secret_key": SECRET,
            "region": "us-east-1",
            "allow_bucket_creation": True,
        }
        filesystem = pyarrow.fs.S3FileSystem(endpoint_override=self.url, **options)

        def writable():
            filesystem.create_dir("traces")
            with filesystem.open_output_stream("traces/probe") as file:
                return file.write(b"x")

        eventually(writable)

    def stop(self):
        self._stack.close()

    def kill(self):
        """A clean stop takes half a minute."""
        self._process.kill()
        self.stop()

    @contextmanager
    def down(self):
        self.stop()
        yield
        self.start()


@pytest.fixture(scope="session")
def storage(programs, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        server = Storage(programs, tmp_path_factory.mktemp("weed"))
        # Without these, clients would look for an instance's credentials.
        settings = {
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
            "EC2_METADATA_DISABLED": "true",
            "REGION": "us-east-1",
        }
        for name, value in (settings | {"ENDPOINT_URL": server.url}).items():
            patch.setenv(f"AWS_{name}", value)
        try:
            server.start()
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="session")
def trino(programs, storage, tmp_path_factory):
    """A coordinator that runs no tasks itself, and one worker."""
    home = next(programs.glob("**/plugin/delta-lake")).parent.parent
    ports = [free_port(), free_port()]
    with ExitStack() as stack:
        for port in ports:
            folder = tmp_path_factory.mktemp("trino")
            leads = port == ports[0]
            (folder / "plugin").mkdir()
            (folder / "plugin/delta-lake").symlink_to(home / "plugin/delta-lake")
            (folder / "etc/catalog").mkdir(parents=True)
            config = {
                "coordinator": str(leads).lower(),
                "http-server.http.port": port,
                "discovery.uri": f"http://127.0.0.1:{ports[0]}",
                "node.environment": "test",
                "node.bind-ip": "127.0.0.1",
                "node.internal-address": "127.0.0.1",
                "plugin.dir": folder / "plugin",
            }
            config |= {"node-scheduler.include-coordinator": "false"} if leads else {}
            catalog = {
                "connector.name": "delta_lake",
                "hive.metastore": "file",
                "hive.metastore.catalog.dir": "s3://traces/metastore",
                "delta.register-table-procedure.enabled": "true",
                "hive.s3.endpoint": storage.url,
                "hive.s3.path-style-access": "true",
                "hive.s3.aws-access-key": KEY,
                "hive.s3.aws-secret-key": SECRET,
            }
            for name, settings in (("config", config), ("catalog/delta", catalog)):
                (folder / f"etc/{name}.properties").write_text(
                    "".join(f"{key}={value}\n" for key, value in settings.items())
                )
            java = [
                next(programs.glob("**/bin/java")),
                "-Xmx3G",
                "-XX:TieredStopAtLevel=1",
                "-XX:ReservedCodeCacheSize=512M",  # The option above lowers it to 48 MB, which these queries fill.
                "-Djdk.attach.allowAttachSelf=true",
            ]
            command = [
                *java,
                "-Dconfig=etc/config.properties",
                "-cp",
                f"{home}/lib/*",
                "io.trino.server.TrinoServer",
            ]
            log = stack.enter_context((folder / "log").open("w"))
            stack.enter_context(running(command, cwd=folder, stdout=log, stderr=log))
        for port in ports:
            eventually(
                lambda port=port: b'"starting":false' in fetch(f"http://127.0.0.1:{port}/v1/info")[1], 240
            )
        yield f"trino://127.0.0.1:{ports[0]}/delta/lanescope"
