package kernel

// WGMMAWidths lets a test compare every instruction of wgmma.cuh with CuTe's.
var WGMMAWidths = wgmmaWidths
