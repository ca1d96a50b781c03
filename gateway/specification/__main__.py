"""Write openapi/openapi.json, in a checkout."""

from pathlib import Path

from gateway.specification.document import as_json, describe

if __name__ == "__main__":
    file = Path(__file__).parents[2] / "openapi" / "openapi.json"
    file.write_bytes(as_json(describe()))
    print(f"Wrote {file}")
