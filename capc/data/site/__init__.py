"""A site's own export, read under the consortium's schema."""

from capc.data.site.findings import Finding
from capc.data.site.reading import SiteTable, read_site
from capc.data.site_map import SiteMap

__all__ = ["Finding", "SiteMap", "SiteTable", "read_site"]
