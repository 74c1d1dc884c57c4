"""The CustomResourceDefinition, generated from the spec."""
