// RUN: mlgraph opt %s -p mlg-place,mlg-fuse | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // The hint on the product's rows reaches the exp before it, and the mask between the two goes.
  // CHECK:      mlg_kernel.fused{{.*}} [[POINT:%\w+]]: index<4096>)
  // CHECK:        mlg_kernel.inside(%{{\w+}}){{.}}[[POINT]]{{.}} {scale = 64, skips = "padding"}
  // CHECK-NOT:    "where"
  // CHECK:        {fn = "exp"}
  // CHECK:      mlg_kernel.fused{{.*}} index<1>, [[ROW:%\w+]]: index<64>, %{{\w+}}: index<512>)
  // CHECK:        mlg_kernel.inside(%{{\w+}}){{.}}[[ROW]]{{.}} {scale = 1, skips = "padding"}
  // CHECK-NOT:    "where"
  // A sum keeps its mask, and may skip the steps that it clears.
  // CHECK:      mlg_kernel.fused
  // CHECK:        mlg_kernel.reduction {{.*}} do ([[STEP:%\w+]]: index<64>)
  // CHECK-NEXT:     mlg_kernel.inside(%{{\w+}}){{.}}[[STEP]]{{.}} {scale = 1, skips = "padding"}
  // CHECK-NEXT:     [[INSIDE:%\w+]] = mlg_kernel.inside(%{{\w+}}){{.}}[[STEP]]{{.}} {scale = 1} :
  // CHECK:          mlg_kernel.apply([[INSIDE]], {{.*}} {fn = "where"}
  mlg_tensor.func {symbol = "main"} do (%n: i64[], %x: f32[64, 64], %w: f32[64, 512]) {
    %rows = mlg_tensor.iota : i64[64]
    %one = mlg_tensor.reshape(%n) : i64[1]
    %sizes = mlg_tensor.broadcast(%one) : i64[64]
    %inside = mlg_tensor.map(%rows, %sizes) {fn = "in_extent"} : bool[64]
    %column = mlg_tensor.reshape(%inside) : bool[64, 1]
    %narrow = mlg_tensor.broadcast(%column) : bool[64, 64]
    %wide = mlg_tensor.broadcast(%column) : bool[64, 512]
    %needed = mlg_tensor.map(%rows, %sizes) {fn = "is_needed"} : bool[64]
    %needed_column = mlg_tensor.reshape(%needed) : bool[64, 1]
    %hint = mlg_tensor.broadcast(%needed_column) : bool[64, 512]
    %zeros = mlg_tensor.constant {elements = f32 "0.0"} : f32[64, 64]
    %wide_zeros = mlg_tensor.constant {elements = f32 "0.0"} : f32[64, 512]
    %e = mlg_tensor.map(%x) {fn = "exp"} : f32[64, 64]
    %cleared = mlg_tensor.map(%narrow, %e, %zeros) {fn = "where"} : f32[64, 64]
    %product = mlg_tensor.contract(%cleared, %w) : f32[64, 512]
    %y = mlg_tensor.map(%hint, %product, %wide_zeros) {fn = "where"} : f32[64, 512]
    %terms = mlg_tensor.map(%wide, %y, %wide_zeros) {fn = "where"} : f32[64, 512]
    %sum = mlg_tensor.reduce(%terms) {kind = "sum", axes = [0]} : f32[512]
    mlg_tensor.yield(%sum)
  }
}
