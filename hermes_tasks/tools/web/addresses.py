"""Decides which IP addresses a page may be fetched from, to prevent server-side request forgery."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

# Cloud metadata services, which give out a machine's credentials.
_METADATA = [
    ip_network(it)
    for it in ("169.254.0.0/16", "100.100.100.200", "168.63.129.16", "fd00:ec2::/32", "fd20:ce::254")
]
# Reserved ranges that `is_global` does not exclude in every Python version.
_SPECIAL = [ip_network(it) for it in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "3fff::/20")]
_GLOBAL_UNICAST = ip_network("2000::/3")
_ENDING_IN_IPV4 = [ip_network(it) for it in ("::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96")]


def is_allowed(text: str, *, allow_private: bool) -> bool:
    address = unwrap_ipv4(ip_address(text))
    if address.is_link_local or address.is_multicast or any(address in it for it in _METADATA):
        return False
    return allow_private or (
        address.is_global
        and (address.version == 4 or address in _GLOBAL_UNICAST)
        and not any(address in it for it in _SPECIAL)
    )


def unwrap_ipv4(address: Address) -> Address:
    """Return the IPv4 address inside a mapped, NAT64 or 6to4 address, or else the address itself."""
    if isinstance(address, IPv4Address):
        return address
    if any(address in it for it in _ENDING_IN_IPV4):
        return IPv4Address(address.packed[-4:])
    return address.sixtofour or address
