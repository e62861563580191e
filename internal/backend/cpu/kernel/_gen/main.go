// Command _gen writes the AVX2 kernels. It is a module of its own to keep avo out of the product.
package main

import (
	"flag"
	"log"
	"os"

	. "github.com/mmcloughlin/avo/build"
)

const buildTag = "!purego"

func main() {
	tilesFile := flag.String("tiles", "", "Go file for the table of tiles")
	flag.Parse()

	ConstraintExpr(buildTag)
	source := tiles()
	vectors()
	delta()
	round()
	q4(1)
	q4(4)
	Generate()
	if err := os.WriteFile(*tilesFile, source, 0o644); err != nil {
		log.Fatal(err)
	}
}
