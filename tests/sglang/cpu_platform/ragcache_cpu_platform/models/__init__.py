"""Names a few stock model classes, which spares SGLang the import of all the others."""
