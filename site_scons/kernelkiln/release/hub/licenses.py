"""The Hugging Face hub's licence identifiers, and what it calls an SPDX licence."""

import re

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from kernelkiln.base.errors import KilnError, closest

LIST_URL = "https://huggingface.co/docs/hub/repositories-licenses"
# The hub rejects a card with any other. This is its list of August 2026.
IDENTIFIERS = frozenset(
    """
    afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
    bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5
    cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0
    cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0
    cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0
    eupl-1.1 eupl-1.2 fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0 grok2-community h-research
    intel-research isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mit
    mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openmdw-1.0 openmdw-1.1 openrail openrail++ osl-3.0 other pddl postgresql
    unknown unlicense wtfpl zlib
    """.split()  # noqa: SIM905
)
# SPDX identifiers that the hub spells otherwise, or for which it has only the licence's family.
_FROM_SPDX = {
    "c-uda-1.0": "c-uda",
    "gpl-1.0": "gpl",
    "lgpl-2.0": "lgpl",
    "lgpllr": "lgpl-lr",
    "odbl-1.0": "odbl",
    "odc-by-1.0": "odc-by",
    "pddl-1.0": "pddl",
    **dict.fromkeys(("gfdl-1.1", "gfdl-1.2", "gfdl-1.3"), "gfdl"),
}
# The hub does not tell these variants of a licence apart.
_VARIANT = re.compile(r"(?:(?:-no)?-invariants)?(?:-only|-or-later|\+)$|(?:-no)?-rfn$")


def _is_spdx(text: str) -> bool:
    try:
        canonicalize_license_expression(text)
    except InvalidLicenseExpression:
        return False
    return True


def card_fields(written: str) -> dict[str, str]:
    """The licence's fields in a card. `written` is an identifier of the hub or of SPDX, in any case."""
    name = written.strip().lower()
    if name in IDENTIFIERS:
        return {"license": name}
    if not name:
        raise KilnError('the hub needs a licence\'s identifier; write one like "Apache-2.0"')
    if not _is_spdx(name) or name == "licenseref-":
        match = closest(name, sorted(IDENTIFIERS))
        raise KilnError(
            f"'{written.strip().splitlines()[0][:60]}' is not a licence that the hub knows"
            + (f"; did you mean '{match}'?" if match else ".")
            + f' Its identifiers are at {LIST_URL}. For a licence of your own, write "LicenseRef-NAME"'
        )
    if not re.fullmatch(r"[\w.+-]+", name):
        raise KilnError(f"the hub takes one licence, and '{written}' is an expression; write one of them, or \"other\"")
    base = _VARIANT.sub("", name)
    if (known := _FROM_SPDX.get(base, base)) in IDENTIFIERS:
        return {"license": known}
    return {"license": "other", "license_name": name.removeprefix("licenseref-").replace("+", "-or-later")}
