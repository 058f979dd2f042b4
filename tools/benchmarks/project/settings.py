import json
import os
import sys
from importlib.util import find_spec

SECRET_KEY = "only-for-benchmarks"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_I18N = False

_given = json.loads(os.environ["BENCHMARK_SETTINGS"])
globals().update(_given)

if _given["USE_PSYCOPG2"]:
    sys.modules["psycopg"] = None  # Django takes psycopg 3 whenever it can import it.

if _given["DATABASES"]["default"]["ENGINE"].endswith("mysql") and not find_spec("MySQLdb"):
    import pymysql

    pymysql.install_as_MySQLdb()
