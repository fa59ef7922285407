from tempra.importer.plugins.lookup import OVERRIDDEN, STANDARD_PLUGINS, creator_of, identity_of

__all__ = ["OVERRIDDEN", "STANDARD_PLUGINS", "creator_of", "identity_of"]
