module lathe/internal/backend/cpu/kernel/_gen

go 1.26.0

require (
	github.com/mmcloughlin/avo v0.6.0
	lathe v0.0.0
)

require (
	github.com/tidwall/gjson v1.20.6 // indirect
	github.com/tidwall/match v1.1.1 // indirect
	github.com/tidwall/pretty v1.3.0 // indirect
	golang.org/x/mod v0.44.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
	golang.org/x/tools v0.54.0 // indirect
)

replace lathe => ../../../../..
