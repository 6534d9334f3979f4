# The parts of docs/ that are made by programs.

.PHONY: reference pictures

reference: all
	@rm -rf lua/dtlua/ops/annotations docs/reference && mkdir lua/dtlua/ops/annotations docs/reference
	@$(DTLUA) --device cpu scripts/write-op-annotations.lua lua/dtlua/ops/annotations
	@$(DTLUA) --device cpu scripts/write-reference.lua docs

pictures: all
	@$(DTLUA) -n 4 --device cpu scripts/draw-pictures.lua docs > /dev/null
