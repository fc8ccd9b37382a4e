kernport_conformance = "acme"
