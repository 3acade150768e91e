"""Names one stock model class, which spares SGLang the import of all the others."""
