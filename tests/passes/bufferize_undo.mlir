// RUN: mlgraph opt %s -p mlg-place,mlg-fuse,mlg-bufferize | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  mlg_tensor.state {symbol = "table", type = f32[1000, 16], fill = f32 "0.0"}
  // A check follows the update, so a kernel of its own first saves the row, and where it starts.
  // CHECK:      mlg_kernel.kernel {symbol = "[[SAVE:save_\d+]]"{{.*}} do ({{.*}}, [[STARTS:%\w+]]: buffer<i64[1] on cpu>, [[ROWS:%\w+]]: buffer<f32[16] on cpu>, [[AT:%\w+]]: index<16>)
  // CHECK:        [[OLD:%\w+]] = mlg_kernel.load({{%\w+}})[16 * [[ROW:%\w+]] + [[AT]]]
  // CHECK-NEXT:   mlg_kernel.store([[OLD]], [[ROWS]])
  // CHECK-NEXT:   [[START:%\w+]] = mlg_kernel.evaluate[16 * [[ROW]]]
  // CHECK-NEXT:   mlg_kernel.store([[START]], [[STARTS]])
  // CHECK:      mlg_buffer.procedure{{.*}}, [[TABLE:%\w+]]: buffer<f32[1000, 16] on cpu>)
  // CHECK-NOT:    mlg_buffer.copy
  // CHECK:        mlg_buffer.save([[TABLE]])
  // CHECK-NEXT:     mlg_buffer.launch({{.*}}) {kernel = "[[SAVE]]"}
  // CHECK-NEXT:   }
  // CHECK-NEXT:   mlg_buffer.launch({{.*}}[[TABLE]]{{.*}})
  // CHECK-NEXT:   mlg_buffer.launch
  // CHECK-NEXT:   mlg_buffer.commit([[TABLE]]) {log = [128, 0]}
  // CHECK-NEXT: }
  mlg_tensor.func {symbol = "main", parameters = ["row", "i", "ok"], reads = ["table"], writes = ["table"]} do (%row: f32[1, 16], %i: i64[], %ok: bool[], %table: f32[1000, 16]) {
    %new = mlg_tensor.update(%table, %row, %i) {starts = [0, 0], steps = [1, 1], axes = [0]} : f32[1000, 16]
    mlg_tensor.assert(%ok) {message = "no"}
    mlg_tensor.yield(%new)
  }
}
